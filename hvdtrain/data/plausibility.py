"""Numbers whose size says that they are not in the unit that they were read in.

If nobody named that unit, the file is refused until the config does. Extreme data do exist, so a unit that the format,
the file or the config names is believed, and only earns a warning.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase.data import covalent_radii

from hvdtrain.data.store.prepared import FrameSet, Store
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.targets import FORCES, STRESS

# Medians over a file. Hot matter reaches a few eV/Å, and 0.5 eV/Å³ is 80 GPa.
_TYPICAL_FORCE = 10.0  # eV/Å; room-temperature molecules give about 25 in kcal/mol/Å
_TYPICAL_STRESS = 0.5  # eV/Å³
_TYPICAL_CLOSEST_PAIR = 0.4  # Å
# The shortest bond of a frame is 0.8 to 1.1 times the sum of its atoms' covalent radii, and 1.89 times that in Bohr.
_BONDS_IN_BOHR = (1.5, 2.2)
_LONGEST_BOND = 1.2
_NOBLE_GASES = (2, 10, 18, 36, 54, 86)  # whose distances are that long in Å too
_FRAMES_SAMPLED = 10
_MOST_ATOMS_SAMPLED = 2000


@dataclass(frozen=True)
class Doubt:
    """A reason to think that a file is in another unit."""

    path: Path
    problem: str
    setting: str  # the key of data.units that settles it
    usual_unit: str  # the one that the file was read in, unless the unit is named
    is_named: bool


def doubts_about(store: Store) -> Iterator[Doubt]:
    """Yield every reason to think that a file of the store is in another unit."""
    notes_of = dict(zip(store.paths, store.notes, strict=True))
    for path, frames in store.frames().by_file():
        notes = notes_of[path]
        named = set(notes["named"])  # the quantities whose unit somebody has stated
        yield from _about_forces(path, frames, named)
        yield from _about_stress(path, frames, named, from_virial=not notes["stress"])
        yield from _about_lengths(path, frames, named)


def _about_forces(path: Path, frames: FrameSet, named: set[str]) -> Iterator[Doubt]:
    forces = np.sqrt(frames.column("force_squares") / (3 * frames.column("atoms")))
    typical = median(forces[frames.has(FORCES)])
    if typical > _TYPICAL_FORCE:
        problem = f"forces are typically {typical:.3g} eV/Å, as if they were in kcal/mol/Å or kJ/mol/Å"
        yield Doubt(path, problem, "energy", "eV", is_named="energy" in named or "forces" in named)


def _about_stress(path: Path, frames: FrameSet, named: set[str], from_virial: bool) -> Iterator[Doubt]:
    stresses = [np.abs(chunk.column("stress")).max(axis=1) for chunk in frames.having(STRESS).chunks()]
    typical = median(np.concatenate([[], *stresses]))
    if typical > _TYPICAL_STRESS and from_virial:
        problem = f"the virial typically gives a stress of {typical:.3g} eV/Å³, as if it were not in eV"
        yield Doubt(path, problem, "energy", "eV", is_named="energy" in named or "virial" in named)
    elif typical > _TYPICAL_STRESS:
        problem = f"the stress is typically {typical:.3g} eV/Å³, as if it were in GPa or kbar"
        yield Doubt(path, problem, "stress", "eV/A^3", is_named="stress" in named)


def _about_lengths(path: Path, frames: FrameSet, named: set[str]) -> Iterator[Doubt]:
    typical = typical_closest_pair(frames)
    if typical < _TYPICAL_CLOSEST_PAIR:
        problem = f"the closest atoms are typically {typical:.3g} Å apart, as if the positions were in nm"
        yield Doubt(path, problem, "length", "Angstrom", is_named="length" in named)
    elif "length" not in named and _looks_like_bohr(frames):
        problem = "even the shortest bonds are almost twice as long as usual, as if the positions were in Bohr"
        yield Doubt(path, problem, "length", "Angstrom", is_named=False)


def typical_closest_pair(frames: FrameSet) -> float:
    """Return the median of the frames' shortest distances, of those frames that have a pair within the cutoff."""
    closest = frames.column("closest_pair")
    return median(closest[np.isfinite(closest)])


def _looks_like_bohr(frames: FrameSet) -> bool:
    """Whether a few frames have bonds as long as in Bohr. Dimers do not count: people stretch them on purpose."""
    sizes = frames.column("atoms")
    candidates = frames[(sizes > 2) & (sizes <= _MOST_ATOMS_SAMPLED)]
    if not len(candidates):
        return False
    places = np.unique(np.linspace(0, len(candidates) - 1, _FRAMES_SAMPLED).astype(int))
    shortest, longest = _BONDS_IN_BOHR
    bonds = np.array([_shortest_bond(frames.store, row) for row in candidates.rows[places]])
    return bool(bonds.min() > _LONGEST_BOND) and shortest < median(bonds) < longest


def _shortest_bond(store: Store, row: int) -> float:
    """A frame's smallest distance over the sum of the two atoms' covalent radii, or NaN if that says nothing."""
    entry = store.index[row]
    atoms = store.atom_rows(np.array([row]))
    numbers = store.numbers[atoms]
    radii = covalent_radii[numbers]
    is_bonded = entry["closest_pair"] < _LONGEST_BOND * 2 * radii.min()
    if is_bonded or np.isin(numbers, _NOBLE_GASES).any():
        return np.nan
    positions = np.ascontiguousarray(store.atoms["position"][atoms])
    pairs = find_pairs(positions, entry["cell"], entry["pbc"], _BONDS_IN_BOHR[1] * 2 * radii.max())
    ratios = np.linalg.norm(pairs.vectors, axis=1) / radii[pairs.atoms].sum(axis=1)
    return float(ratios.min(initial=np.inf))


def median(values: np.ndarray) -> float:
    """Return the median, or NaN if there are no values, so that every comparison is false."""
    return float(np.median(values)) if len(values) else np.nan
