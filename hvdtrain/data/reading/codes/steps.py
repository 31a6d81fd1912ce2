"""A step of a DFT code's run, filled in while its output is read, and the messages that such readers share."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.data.reading.text import lines as output_text
from hvdtrain.data.reading.text.lines import Lines
from hvdtrain.runtime.errors import FrameError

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


@dataclass
class Step:
    """One geometry and its labels, in eV and Å. The energy is the one whose derivatives the forces are."""

    elements: list[int]
    positions: np.ndarray
    cell: np.ndarray | None
    energy: float | None = None
    forces: np.ndarray | None = None
    stress: np.ndarray | None = None
    charge: float | None = None
    multiplicity: float | None = None
    unconverged: bool = False
    findings: list[Finding] = field(default_factory=list)

    @property
    def awaits_forces(self) -> bool:
        return self.energy is not None and self.forces is None and not self.unconverged


def finished(step: Step | None, lines: Lines) -> Iterator[RawFrame]:
    """The step's frame, if its SCF cycle came to an end. The lines before the current one are then whole."""
    if step is None or (step.energy is None and step.forces is None and not step.unconverged):
        return
    lines.whole = lines.number - 1
    yield output_text.step_frame(
        step.elements,
        step.positions,
        np.zeros((3, 3)) if step.cell is None else step.cell,
        pbc=[step.cell is not None] * 3,
        unconverged=step.unconverged,
        findings=step.findings,
        energy=step.energy,
        forces=step.forces,
        stress=step.stress,
        total_charge=step.charge,
        spin_multiplicity=step.multiplicity,
    )


def voigt(tensor: np.ndarray) -> np.ndarray:
    """The six components of a 3 × 3 stress, in the order xx yy zz yz xz xy."""
    return tensor.ravel()[[0, 4, 8, 5, 2, 1]]


def not_atoms_alone(cause: str) -> FrameError:
    """The refusal of a run whose labels depend on more than the elements and the positions."""
    return FrameError(
        f"the run has {cause}, so its energies and forces are not those of the atoms alone. Repeat it without, or "
        "leave the file out."
    )
