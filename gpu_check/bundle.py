"""Collect the wheels and Horovod's source package that a bare PyTorch CUDA image lacks."""

import argparse
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

from gpu_check.folders import BUNDLE, MANIFEST, ROOT
from gpu_check.wheels import collect_wheels, download

HOROVOD = "horovod==0.28.1"
MOST_BYTES = 60_000_000
# scipy is the one that torch does not bring. With it the bundle would be too large, whereas matplotlib fits.
ASSUMED = frozenset({"numpy", "scipy", "sympy", "torch", "triton"})
# An image that uv made has no pip, and an older setuptools builds no wheel without `wheel`.
TOOLS = ("pip", "wheel")


def project_requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    return [*project["build-system"]["requires"], *project["project"]["dependencies"]]


def horovod_requirements(archive: Path) -> list[str]:
    with tarfile.open(archive) as package:
        listing = package.extractfile(f"{archive.name.removesuffix('.tar.gz')}/horovod.egg-info/requires.txt")
        assert listing is not None
        # The sections that follow the first are extras, and a backport for Python 3.6.
        return listing.read().decode().partition("\n[")[0].split()


def fill(folder: Path, python: str, machine: str) -> None:
    horovod = horovod_requirements(download(folder, HOROVOD, "--no-binary=horovod"))
    assumed = collect_wheels(folder, [*TOOLS, *project_requirements(), *horovod], ASSUMED, python, machine)
    manifest = {"python": python, "machine": machine, "assumed": sorted(assumed)}
    (folder / MANIFEST.name).write_text(json.dumps(manifest, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-bundle", description=__doc__)
    parser.add_argument("--python", default="3.12", help="the image's Python version")
    parser.add_argument("--machine", default="x86_64", help="the image's processor")
    arguments = parser.parse_args()
    # The bundle is replaced only by a whole one.
    with tempfile.TemporaryDirectory() as scratch:
        try:
            fill(Path(scratch), arguments.python, arguments.machine)
        except subprocess.CalledProcessError as error:
            sys.exit(f"No bundle was made, because pip could not download {error.cmd[-1]}.")
        sizes = {file.name: file.stat().st_size for file in Path(scratch).iterdir()}
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            print(f"{sizes[name] / 1e6:6.1f} MB  {name}")
        total = sum(sizes.values())
        if total >= MOST_BYTES:
            sys.exit(
                f"No bundle was made: it would have {total / 1e6:.1f} MB, and must stay under {MOST_BYTES / 1e6:.0f}. "
                "Add a large package that the image has to ASSUMED in gpu_check/bundle.py."
            )
        shutil.rmtree(BUNDLE, ignore_errors=True)
        shutil.copytree(scratch, BUNDLE)
    BUNDLE.chmod(0o755)  # the temporary folder was private, and a container may run as another user
    print(f"{BUNDLE} has {total / 1e6:.1f} MB for Python {arguments.python} on {arguments.machine}.")
    print(f"The image must have {', '.join(json.loads(MANIFEST.read_text())['assumed'])}.")


if __name__ == "__main__":
    main()
