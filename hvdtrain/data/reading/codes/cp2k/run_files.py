"""Which files of a folder belong to one CP2K run."""

import re
from pathlib import Path

from hvdtrain.data.reading import opening
from hvdtrain.data.reading.codes.cp2k.evaluations import BANNER, SINGLE_POINTS
from hvdtrain.runtime.text import decoded

_POSITIONS = re.compile(r"(?P<project>.*?)(?P<dash>-?)pos(?P<rest>(-\w+)?)\.xyz(\.(gz|bz2|xz))?")


def is_positions(path: Path) -> bool:
    return bool(_POSITIONS.fullmatch(path.name))


def sibling(positions: Path, content: str) -> Path | None:
    """Return the file of `frc`, `vel` or `cell` that goes with PROJECT-pos-1.xyz, whatever its compression."""
    match = _POSITIONS.fullmatch(positions.name)
    if not match:
        return None
    project, dash, rest = match.group("project", "dash", "rest")
    name = f"{project}{rest}.cell" if content == "cell" else f"{project}{dash}{content}{rest}.xyz"
    return _existing(positions.parent, name)


def trajectory_of(output: Path) -> Path | None:
    """Return the file of positions beside the output of a run that moves the atoms, if there is one."""
    project = _moving_project(output)
    return None if project is None else _existing(output.parent, f"{project}-pos-1.xyz")


def outputs_of(positions: Path) -> list[Path]:
    """Return the outputs that name a trajectory's project, or else those whose trajectory was renamed."""
    match = _POSITIONS.fullmatch(positions.name)
    if not match:
        return []
    projects = {file: _moving_project(file) for file in sorted(positions.parent.iterdir()) if file.is_file()}
    outputs = [file for file, project in projects.items() if project == match["project"]]
    if outputs:
        return outputs
    return [file for file, project in projects.items() if project is not None and not trajectory_of(file)]


def companions(positions: Path) -> list[Path]:
    """Return the other files of a trajectory's run."""
    try:
        # The velocities look like positions, and count only so that a glob does not read them as such.
        siblings = [sibling(positions, content) for content in ("frc", "cell", "vel")]
        return [file for file in siblings if file] + outputs_of(positions)
    except OSError:
        return []  # the reader says why


def _existing(folder: Path, name: str) -> Path | None:
    for ending in ("", ".gz", ".bz2", ".xz"):
        file = folder / f"{name}{ending}"
        if file.is_file():
            return file
    return None


def _moving_project(path: Path) -> str | None:
    """Return the project's name, if this is the output of a run that moves the atoms."""
    try:
        text = decoded(opening.head(path))
    except opening.READ_ERRORS:
        return None
    settings = dict(re.findall(r"GLOBAL\| (Project name|Run type) +(\S+)", text))
    if not BANNER.search(text) or settings.get("Run type", "") in SINGLE_POINTS:
        return None
    return settings.get("Project name", "")
