"""What a model did beyond its training frames, and what of that makes it unfit for MD."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from ase.data import atomic_numbers, covalent_radii

_HOLE_DEPTH = 0.5  # eV for a dimer, and eV/atom under compression
_STRONGEST_BOND = 15.0  # eV; carbon monoxide has 11
_SHORTEST_BOND = 0.6  # of the sum of the covalent radii, as in Cr2
_MILD_COMPRESSION = 0.9
_DRIFT = 0.01  # of the total energy, in eV/atom
_BLOW_UP = 0.2
_RUNAWAY = 2.0  # eV/atom of potential energy released, which is over 15,000 K
_COLLAPSE = 0.5  # of the shortest training distance of the pair's elements
_LONGEST_COLLAPSE = 1.0  # Å; elements that were only seen far apart may well bond
_WEAKEST_BOND = 0.1  # eV
# These can have dimers that are bound by less.
_CLOSED_SHELLS = {"He", "Ne", "Ar", "Kr", "Xe", "Rn", "Be", "Mg", "Ca", "Sr", "Ba", "Mn", "Zn", "Cd", "Hg", "Eu", "Yb"}


@dataclass(frozen=True)
class Curve:
    """A model's energy as a dimer closes or a frame is compressed."""

    name: str
    elements: list[str]
    x: np.ndarray  # ascending: a distance in Å, or the factor on all lengths
    energies: np.ndarray  # in eV from the separated atoms, or in eV/atom from the unscaled frame
    covered: tuple[float, float] | None  # by the training frames

    def hole(self, below: float) -> tuple[float, float] | None:
        """Return where and how far the energy falls most as x goes down from `below`, or None if it hardly does."""
        is_below = self.x <= below
        x = self.x[is_below][::-1]
        energies = self.energies[is_below][::-1]
        falls = np.nan_to_num(np.maximum.accumulate(energies) - energies, nan=np.inf, posinf=np.inf)
        if falls.max(initial=0) <= _HOLE_DEPTH:
            return None
        return x[falls.argmax()], falls.max()


@dataclass
class Trajectory:
    """The record of a short MD run at constant energy."""

    name: str
    atoms: int
    temperature: float  # of the first velocities, in K
    femtoseconds: float  # of a step
    totals: list[float] = field(default_factory=list)  # energies in eV/atom, by step
    potentials: list[float] = field(default_factory=list)
    approaches: list[tuple[float, float, str]] = field(default_factory=list)  # ratio to training, distance, elements
    failure: str | None = None

    def record(self, potential: float, kinetic: float, ratio: float, distance: float, pair: str) -> bool:
        """Add a step's energies per atom and its closest approach, and return whether the run can go on."""
        self.totals.append(potential + kinetic)
        self.potentials.append(potential)
        self.approaches.append((ratio, distance, pair))
        released = self.potentials[0] - potential
        if ratio < _COLLAPSE and distance < _LONGEST_COLLAPSE:
            self.failure = f"{pair} collapsed to {distance:.2f} Å"
        elif self.drift > _BLOW_UP:
            self.failure = f"the total energy jumped by {self.drift:.3g} eV/atom"
        elif released > _RUNAWAY:
            self.failure = f"the potential energy fell by {released:.3g} eV/atom"
        return self.failure is None

    @property
    def duration(self) -> float:
        return max(0, len(self.totals) - 1) * self.femtoseconds

    @property
    def drift(self) -> float:
        """The largest departure from the first total energy."""
        return float(np.abs(np.subtract(self.totals, self.totals[:1])).max(initial=0))


@dataclass(frozen=True)
class Probes:
    """The results of all trials of one model: dimers, compressed frames and MD runs."""

    dimers: list[Curve]
    pair_count: int  # of which the dimers are the commonest
    compressions: list[Curve]
    trajectories: list[Trajectory]

    def faults(self) -> list[str]:
        """Return a description of each fault in whole sentences, the gravest first."""
        return [*self._of_md(), *self._of_compression(), *self._of_dimers()]

    def unbound_dimers(self) -> list[str]:
        """Return the names of the dimers that should form a bond, and have none."""
        bonding = [curve for curve in self.dimers if _CLOSED_SHELLS.isdisjoint(curve.elements)]
        return [curve.name for curve in bonding if curve.energies.min() > -_WEAKEST_BOND]

    def _of_md(self) -> Iterator[str]:
        for run in self.trajectories:
            start = f"MD from {run.name} at {run.temperature:g} K"
            if run.failure:
                yield f"Blow-up: in {start}, {run.failure} after {run.duration:g} fs."
            elif run.drift > _DRIFT:
                yield f"Drift: in {start}, the total energy moved by {1000 * run.drift:.0f} meV/atom."

    def _of_compression(self) -> Iterator[str]:
        for curve in self.compressions:
            densest_in_training = curve.covered[0] if curve.covered else 1
            hole = curve.hole(min(_MILD_COMPRESSION, densest_in_training))
            if hole is None:
                continue
            factor, depth = hole
            fault = f"Hole: when {curve.name} is scaled to {factor:.2f}, its energy {_falls(depth, 'eV/atom')}."
            bottom = np.interp(factor, curve.x, curve.energies)
            if 0 < bottom < np.inf:
                fault += f" It is still {bottom:.3g} eV/atom above the frame's own there."
            yield fault

    def _of_dimers(self) -> Iterator[str]:
        for curve in self.dimers:
            radii = sum(covalent_radii[atomic_numbers[symbol]] for symbol in curve.elements)
            shortest_in_training = curve.covered[0] if curve.covered else np.inf
            hole = curve.hole(min(_SHORTEST_BOND * radii, shortest_in_training))
            if not hole and curve.energies.min() < -_STRONGEST_BOND:
                hole = curve.x[curve.energies.argmin()], -curve.energies.min()
            if hole:
                distance, depth = hole
                yield f"Hole: as the dimer {curve.name} closes to {distance:.2f} Å, its energy {_falls(depth, 'eV')}."


def _falls(depth: float, unit: str) -> str:
    return f"falls by {depth:.3g} {unit}" if np.isfinite(depth) else "is not finite"
