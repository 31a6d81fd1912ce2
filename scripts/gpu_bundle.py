"""The packages that a bare PyTorch image lacks, for `make gpu-check` on a node without a network.

`collect` downloads them into gpu-bundle/. On the node, `install` makes a virtual environment of them and the image's.
"""

import argparse
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import venv
from importlib import util
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / "gpu-bundle"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
HOROVOD = "horovod==0.28.1"
MOST_BYTES = 60_000_000
IN_THE_IMAGE = ["numpy", "scipy", "sympy", "torch"]  # too large to carry
# An image that uv made has no pip, and an older setuptools builds no wheel without `wheel`.
TOOLS = ["pip", "pytest", "wheel", *PROJECT["build-system"]["requires"]]


def download(folder: Path, *arguments: str) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, *arguments], check=True)


def horovod_requirements(archive: Path) -> list[str]:
    """Return what Horovod's source package requires, without its extras."""
    with tarfile.open(archive) as package:
        listing = package.extractfile(f"{archive.name.removesuffix('.tar.gz')}/horovod.egg-info/requires.txt")
        return listing.read().decode().partition("\n[")[0].split()


def resolve(requirements: list[str], python: str, machine: str) -> list[str]:
    """Return pinned versions of all that is required. Unlike pip, uv can leave out torch and what only it needs."""
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as excluded:
        print(*IN_THE_IMAGE, sep="\n", file=excluded, flush=True)
        command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-header", "--no-annotate"]
        command += ["--no-python-downloads"]  # no package is built, so the target's Python is not needed
        command += ["--constraints", "constraints.txt", "--excludes", excluded.name, "--only-binary", ":all:"]
        command += ["--python-version", python, "--python-platform", f"{machine}-manylinux_2_28"]
        return subprocess.check_output(command, input="\n".join(requirements), text=True, cwd=ROOT).split()


def collect(python: str, machine: str) -> None:
    """Replace the bundle with one for that Python and processor, but only by a whole one that is small enough."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        download(folder, "--no-binary=horovod", HOROVOD)
        (archive,) = folder.iterdir()
        pins = resolve([*TOOLS, *PROJECT["project"]["dependencies"], *horovod_requirements(archive)], python, machine)
        # torch's own wheels need glibc 2.28, so every image has that.
        platforms = [f"--platform=manylinux_2_{minor}_{machine}" for minor in range(17, 29)]
        platforms.append(f"--platform=manylinux2014_{machine}")
        download(folder, "--only-binary=:all:", f"--python-version={python}", *platforms, *pins)
        (folder / "target").write_text(target(python, machine))
        size = sum(file.stat().st_size for file in folder.iterdir())
        if size >= MOST_BYTES:
            sys.exit(f"No bundle was made: it would have {size / 1e6:.1f} MB. Add a large package to IN_THE_IMAGE.")
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.copytree(folder, BUNDLE)
    BUNDLE.chmod(0o755)  # the temporary folder was private, and a container may run as another user
    print(f"{BUNDLE} has {size / 1e6:.1f} MB for Python {python} on {machine}.")


def target(python: str, machine: str) -> str:
    return f"TARGET_PYTHON={python} TARGET_MACHINE={machine}"


def require_fitting_image(device: str) -> None:
    """Stop if the bundle is for another Python or processor, or if the image lacks a package or a program."""
    here = target(sysconfig.get_python_version(), platform.machine())
    if not (BUNDLE / "target").exists() or (BUNDLE / "target").read_text() != here:
        sys.exit(f"There is no bundle for this Python. Run `make gpu-bundle {here}`, and copy it to {BUNDLE}.")
    packages = list(IN_THE_IMAGE)
    programs = ["cc", "cmake", "g++", "make"]
    if device == "cuda":
        packages.append("triton")
        programs.append("nvcc")
    missing = [name for name in packages if util.find_spec(name) is None]
    missing += [name for name in programs if shutil.which(name) is None]
    if missing:
        sys.exit(f"The image lacks {', '.join(missing)}.")


def install(folder: Path, device: str) -> None:
    """Make a virtual environment that borrows the image's packages, and add hvdtrain and what it needs."""
    require_fitting_image(device)
    venv.create(folder, symlinks=True)
    # `--system-site-packages` would skip the packages of an image that is itself a virtual environment.
    image_folders = [*site.getsitepackages(), site.getusersitepackages()]
    borrowing = [f"import site; site.addsitedir({path!r})\n" for path in sys.path if path in image_folders]
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "image.pth").write_text("".join(borrowing))
    # pip never removes a package outside its environment, so a version that is too old is only hidden.
    (wheel,) = BUNDLE.glob("pip-*.whl")
    pip = [folder / "bin/python", wheel / "pip", "install", "--quiet", "--no-index", "--find-links", BUNDLE.as_uri()]
    subprocess.run([*pip, *TOOLS], check=True)
    subprocess.run([*pip, "--no-build-isolation", "--editable", ROOT], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    collecting = actions.add_parser("collect")
    collecting.add_argument("--python", default="3.12", help="the image's Python version")
    collecting.add_argument("--machine", default="x86_64", help="the image's processor")
    installing = actions.add_parser("install")
    installing.add_argument("folder", type=Path)
    installing.add_argument("device", choices=("cuda", "cpu"))
    arguments = parser.parse_args()
    try:
        if arguments.action == "collect":
            collect(arguments.python, arguments.machine)
        else:
            install(arguments.folder, arguments.device)
    except subprocess.CalledProcessError:
        sys.exit("The packages could not be fetched or installed, for the reason above.")


if __name__ == "__main__":
    main()
