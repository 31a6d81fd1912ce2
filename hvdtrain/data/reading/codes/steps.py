"""A step of a DFT code's run, filled in while its output is read, and the messages that such readers share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text.lines import Lines
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import TARGETS

AFTER_XYZ = 20  # a format's `order`: the comment line of an XYZ file may well quote a program's banner

NO_STEP = (
    "it holds no finished SCF cycle: the run was cut short or aborted before its first, or it is of a kind that "
    "gives no total energy. Repeat the calculation or leave the file out."
)
CONSTRAINED_FORCES = Finding(
    Kind.OTHER_SURFACE,
    "have forces that a constraint has changed, so their forces are left out; repeat them without the constraint to "
    "get true forces",
    ("forces",),
)
LATER_CYCLES_UNREAD = Finding(
    Kind.NOTE, "are followed by SCF cycles whose positions the output does not print, and those cycles are not read"
)


_TARGET_NAMES = {target.name for target in TARGETS}


class _Applied(Finding):
    """Something outside the atoms acted on them throughout a run, for which `checked` refuses the file."""


@dataclass
class Step:
    """One geometry and its labels, in eV and Å. The energy is the one whose derivatives the forces are.

    A number that was too large to be printed is infinite.
    """

    elements: list[int] | np.ndarray
    positions: np.ndarray
    cell: np.ndarray | None
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    charge: float | None = None
    multiplicity: float | None = None
    unconverged: bool = False
    findings: list[Finding] = field(default_factory=list)
    pbc: Sequence[bool] | None = None  # None for a cell that is periodic along all three vectors, or for no cell
    other_energies: dict[str, float | None] = field(default_factory=dict)  # by the key that data.keys.energy can name

    @property
    def awaits_forces(self) -> bool:
        return self.energy is not None and self.forces is None and not self.unconverged

    def frame(self) -> RawFrame:
        """Return the step as a frame, without the labels that overflowed."""
        has_cell = self.cell is not None
        frame = RawFrame(
            numbers=np.array(self.elements, dtype=int),
            positions=self.positions,
            cell=np.zeros((3, 3)) if self.cell is None else self.cell,
            pbc=np.full(3, has_cell) if self.pbc is None else np.array(self.pbc),
            standard=True,
            unconverged=self.unconverged,
            findings=list(self.findings),
        )
        labels: dict[str, Any] = {
            "energy": self.energy,
            **self.other_energies,
            "forces": self.forces,
            "stress": self.stress,
            "total_charge": self.charge,
            "spin_multiplicity": self.multiplicity,
        }
        for key, label in labels.items():
            if label is None:
                continue
            if not np.isinf(label).any():
                entries = frame.arrays if key == "forces" else frame.values
                entries[key] = label
            elif key in _TARGET_NAMES and not self.unconverged:
                text = f"have asterisks for their {key}, too large to be printed, so that label is left out"
                frame.findings.append(Finding(Kind.UNUSABLE_LABEL, text, (key,)))
        return frame


def finished(step: Step | None, lines: Lines) -> Iterator[RawFrame]:
    """Yield the step's frame, if its SCF cycle came to an end. The lines before the current one are then whole."""
    if step is None or (step.energy is None and step.forces is None and not step.unconverged):
        return
    lines.last_complete_frame = lines.number - 1
    yield step.frame()


def applied(influence: str) -> Finding:
    """Return the finding for a run under a field or forces from outside, such as "an external electric field"."""
    return _Applied(Kind.OTHER_SURFACE, f"were computed with {influence}")


def checked(frames: Iterator[RawFrame], settings: ReadingConfig, problem: str) -> Iterator[RawFrame]:
    """Yield a file's frames. It is refused with `problem` if it has none, and also if anything was `applied`."""
    for frame in at_least_one(frames, problem):
        influences = [finding.text for finding in frame.findings if isinstance(finding, _Applied)]
        if influences and not settings.old_rules:
            raise FrameError(
                f"its energy and forces {influences[0]}, so they do not follow from the atoms alone, which are all "
                "that a model sees. Compute these structures again without that, or leave the file out."
            )
        yield frame


def at_least_one(frames: Iterator[RawFrame], problem: str) -> Iterator[RawFrame]:
    """Yield a file's frames. It is refused with `problem` if it has none."""
    first = next(frames, None)
    if first is None:
        raise FrameError(problem)
    yield first
    yield from frames


def voigt(tensor: np.ndarray) -> np.ndarray:
    """Return the six components of a 3 × 3 stress, in the order xx yy zz yz xz xy."""
    return tensor.ravel()[[0, 4, 8, 5, 2, 1]]


def not_atoms_alone(cause: str) -> FrameError:
    """Return the refusal of a run whose labels depend on more than the elements and the positions."""
    return FrameError(
        f"the run has {cause}, so its energies and forces are not those of the atoms alone. Repeat it without, or "
        "leave the file out."
    )
