"""Which files of a folder belong to one CP2K run."""

import re
from pathlib import Path

from hvdtrain.data.reading import opening
from hvdtrain.data.reading.codes.cp2k.evaluations import BANNER, SINGLE_POINTS
from hvdtrain.runtime.text import USER_TEXT

_POSITIONS = re.compile(r"(?P<project>.*?)(?P<dash>-?)pos(?P<rest>(-\w+)?)\.xyz(\.(gz|bz2|xz))?")


def is_positions(path: Path) -> bool:
    return bool(_POSITIONS.fullmatch(path.name))


def sibling(positions: Path, kind: str) -> Path | None:
    """For PROJECT-pos-1.xyz, the file of `frc`, `vel` or `cell`, whatever its compression."""
    if not (parts := _POSITIONS.fullmatch(positions.name)):
        return None
    project, dash, rest = parts.group("project", "dash", "rest")
    name = f"{project}{rest}.cell" if kind == "cell" else f"{project}{dash}{kind}{rest}.xyz"
    return _existing(positions.parent, name)


def trajectory_of(output: Path) -> Path | None:
    project = _moving_project(output)
    return None if project is None else _existing(output.parent, f"{project}-pos-1.xyz")


def outputs_of(positions: Path) -> list[Path]:
    """The outputs that name its project, or else those whose trajectory was renamed."""
    if not (parts := _POSITIONS.fullmatch(positions.name)):
        return []
    projects = {file: _moving_project(file) for file in sorted(positions.parent.iterdir()) if file.is_file()}
    own = [file for file, project in projects.items() if project == parts["project"]]
    return own or [file for file, project in projects.items() if project is not None and not trajectory_of(file)]


def companions(positions: Path) -> list[Path]:
    # The velocities look like positions, and count only so that a glob does not read them as such.
    try:
        return [*filter(None, (sibling(positions, kind) for kind in ("frc", "cell", "vel"))), *outputs_of(positions)]
    except OSError:
        return []  # the reader says why


def _existing(folder: Path, name: str) -> Path | None:
    return next(filter(Path.is_file, (folder / f"{name}{ending}" for ending in ("", ".gz", ".bz2", ".xz"))), None)


def _moving_project(path: Path) -> str | None:
    """The project's name, if this is the output of a run that moves the atoms."""
    try:
        text = opening.head(path).decode(USER_TEXT)
    except opening.READ_ERRORS:
        return None
    settings = dict(re.findall(r"GLOBAL\| (Project name|Run type) +(\S+)", text))
    if not BANNER.search(text) or settings.get("Run type", "") in SINGLE_POINTS:
        return None
    return settings.get("Project name", "")
