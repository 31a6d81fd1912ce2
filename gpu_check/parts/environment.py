"""A virtual environment that borrows the image's packages and adds what it lacks. The image's Python runs this."""

import json
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import util
from pathlib import Path

from gpu_check.check import Check
from gpu_check.folders import BUNDLE, MANIFEST, PYTHON, ROOT, VENV
from gpu_check.report import fenced

_DESCRIBE = """
import sys, torch
from importlib.metadata import distributions
print("torch", torch.__version__, "for CUDA", torch.version.cuda, "with", torch.get_num_threads(), "threads")
for gpu in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(gpu))
print("Added to the image:", *sorted(f"{d.name}=={d.version}" for d in distributions(path=[sys.argv[1]])))
"""


def run(check: Check) -> None:
    manifest = json.loads(MANIFEST.read_text())
    python, machine = sysconfig.get_python_version(), platform.machine()
    if (python, machine) != (manifest["python"], manifest["machine"]):
        sys.exit(
            f"The bundle is for Python {manifest['python']} on {manifest['machine']}, and this is {python} on "
            f"{machine}. Run `make gpu-bundle TARGET_PYTHON={python} TARGET_MACHINE={machine}`."
        )
    packages = [*manifest["assumed"], *(["triton"] if check.on_gpu else [])]
    programs = ["cc", "cmake", "g++", "make", *(["nvcc"] if check.on_gpu else [])]
    _expect_all(check, "packages", packages, [name for name in packages if util.find_spec(name) is None])
    _expect_all(check, "programs", programs, [name for name in programs if shutil.which(name) is None])

    added = _create_venv()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    _install("pip", "wheel", *project["build-system"]["requires"])
    _install("--no-build-isolation", "--editable", str(ROOT))

    machine_facts = subprocess.check_output([PYTHON, "-c", _DESCRIBE, added], text=True)
    if check.on_gpu:
        trial = subprocess.run([PYTHON, "-c", "import torch; torch.ones(1, device='cuda').sum().item()"])
        check.expect("torch computes on a GPU", trial.returncode == 0)
    check.note(fenced(f"Python {platform.python_version()} on {platform.platform()}\n{machine_facts}"))


def _expect_all(check: Check, kind: str, needed: list[str], missing: list[str]) -> None:
    lack = f", but it lacks **{', '.join(missing)}**" if missing else ""
    check.expect(f"the image must have the {kind} {', '.join(needed)}{lack}", not missing)


def _create_venv() -> Path:
    """Returns its folder of packages. `--system-site-packages` would skip those of an image that is itself a venv."""
    venv.create(VENV, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(VENV)}))
    borrowed = [folder for folder in sys.path if folder in (*site.getsitepackages(), site.getusersitepackages())]
    (packages / "image.pth").write_text("".join(f"import site; site.addsitedir({folder!r})\n" for folder in borrowed))
    return packages


def _install(*arguments: str) -> None:
    """pip never removes a package outside its environment, so a version that is too old is only hidden."""
    (pip,) = BUNDLE.glob("pip-*.whl")
    if subprocess.run([PYTHON, pip / "pip", "install", *arguments]).returncode:
        sys.exit(
            "The image and the bundle together lack what pip names above. If pyproject.toml has changed, run "
            "`make gpu-bundle` again."
        )
