"""Which configurations of ML_AB and ML_ABN are steps that another file beside them also has."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame

_SAME = 1e-4  # Å and eV/Å; an OUTCAR has five decimals for positions
_REPEAT = Finding(Kind.OTHER_SURFACE, "repeat steps that are read from another file beside it, so they are left out")


def marked(frames: Iterable[RawFrame], earlier: Iterable[RawFrame]) -> Iterator[RawFrame]:
    """Yield the frames, with a finding on each that has the atoms, the geometry and the forces of an earlier one."""
    by_force: dict[int, list[RawFrame]] = defaultdict(list)
    for step in earlier:
        if _has_forces(step):
            by_force[_bin(step)].append(step)
    for frame in frames:
        if _has_forces(frame):
            middle = _bin(frame)
            candidates = by_force[middle - 1] + by_force[middle] + by_force[middle + 1]
            if any(_same(frame, step) for step in candidates):
                frame.findings.append(_REPEAT)
        yield frame


def _has_forces(frame: RawFrame) -> bool:
    return "forces" in frame.arrays and bool(np.abs(frame.arrays["forces"]).max() < 1e100)


def _bin(frame: RawFrame) -> int:
    """Return the bin of a frame's largest force. A repeat of the frame is in that bin or in one next to it."""
    return round(np.abs(frame.arrays["forces"]).max() / _SAME)


def _same(frame: RawFrame, step: RawFrame) -> bool:
    if not np.array_equal(frame.numbers, step.numbers):
        return False
    if not (_close(frame.cell, step.cell) and _close(frame.arrays["forces"], step.arrays["forces"])):
        return False
    # One file may have wrapped an atom into the cell that the other has not.
    shifts = frame.positions - step.positions
    cell_shifts = np.round(shifts @ np.linalg.pinv(frame.cell))
    return _close(shifts, cell_shifts @ frame.cell)


def _close(one: np.ndarray, other: np.ndarray) -> bool:
    return bool(np.abs(one - other).max() < _SAME)
