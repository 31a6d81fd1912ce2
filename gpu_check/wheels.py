"""Downloading wheels for another Python, without the packages that the image has.

pip cannot leave a dependency out, so it would download torch, and it reads markers for the Python that runs it.
The dependencies are therefore followed here.
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict, deque
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

from gpu_check.folders import ROOT

_GLIBC_MINORS = range(17, 29)  # torch's own wheels need glibc 2.28, so every image has that


def download(folder: Path, requirement: str, *options: str) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-c", str(ROOT / "constraints.txt")]
        subprocess.run([*pip, "--dest", scratch, *options, requirement], check=True)
        (file,) = Path(scratch).iterdir()
        return Path(shutil.move(file, folder / file.name))


def collect_wheels(
    folder: Path, requirements: list[str], assumed: frozenset[str], python: str, machine: str
) -> set[str]:
    """Download the requirements and all that they need. Returns those of `assumed` that were needed."""
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    options = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={p}_{machine}" for p in platforms)]
    target = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "platform_machine": machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    wheels: dict[str, Path] = {}
    versions: dict[str, SpecifierSet] = defaultdict(SpecifierSet)
    followed: set[tuple[Path, str]] = set()
    queue = deque((Requirement(text), "") for text in requirements)
    while queue:
        requirement, extra = queue.popleft()
        if requirement.marker and not requirement.marker.evaluate(target | {"extra": extra}):
            continue
        name = canonicalize_name(requirement.name)
        versions[name] &= requirement.specifier
        if name in assumed:
            continue
        if name in wheels and parse_wheel_filename(wheels[name].name)[1] not in versions[name]:
            wheels.pop(name).unlink()
        if name not in wheels:
            wheels[name] = download(folder, f"{name}{versions[name]}", *options)
        for extra in ("", *requirement.extras):
            if (wheels[name], extra) not in followed:
                followed.add((wheels[name], extra))
                queue += [(needed, extra) for needed in _requirements(wheels[name])]
    return set(versions) & assumed


def _requirements(wheel: Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (info,) = (entry for entry in zipfile.Path(archive).iterdir() if entry.name.endswith(".dist-info"))
        metadata = message_from_bytes((info / "METADATA").read_bytes())
    return [Requirement(text) for text in metadata.get_all("Requires-Dist", [])]
