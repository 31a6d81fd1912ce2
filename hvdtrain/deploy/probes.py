"""Trying a model beyond its training frames: dimers, compression and short hot MD."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

from hvdtrain.data.batches import species_table
from hvdtrain.deploy.calculator import Calculator
from hvdtrain.evaluation.md_faults import Curve, Probes, Trajectory
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models.repulsive_core import Crowding
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.progress import Progress

_MOST_DIMERS = 12
_SCALES = np.arange(36, 98) / 80  # from 0.45 to about 1.2, with 1 among them
_FEWEST_MD_ATOMS = 16  # a smaller cell is repeated, or it could hardly become disordered


class _ClosestPair(NamedTuple):
    """The two atoms that are closest, relative to the training frames' shortest distance for their elements."""

    ratio: float
    distance: float
    elements: str


class _TrialCalculator(Calculator):
    """A calculator that does not warn of the repulsive core, since the trials go into it on purpose."""

    def _core_acts(self) -> None:
        pass


def probe(
    folder: Path, coverage: dict[str, Any], steps: int, temperature: float, device: str, trust_code: bool
) -> Probes:
    """Run all trials on a run's model. `coverage` is the run's coverage.json, and is empty if it has none."""
    recipe = SavedModel.read(folder, trust_code).recipe

    @cache
    def calculator_for(head: str) -> Calculator:
        return _TrialCalculator(folder, device, trust_code=trust_code, head=head)

    pairs = coverage.get("pairs")  # each has two elements and their shortest distance in training
    if not pairs:
        pairs = [[*elements, None] for elements in itertools.combinations_with_replacement(recipe.elements, 2)]
    head = recipe.heads[0]
    usual_state = dict(zip(("charge", "spin"), recipe.states.get(head, [()])[0], strict=False))
    dimers = [_dimer(calculator_for(head), recipe.cutoff, usual_state, *pair) for pair in pairs[:_MOST_DIMERS]]

    samples = coverage.get("samples", [])
    compressions = []
    trajectories = []
    with Progress("Trying the model", len(samples) * steps) as progress:
        for sample in samples:
            atoms = Atoms(**sample["atoms"], calculator=calculator_for(sample["head"]))
            compressions.append(_compression(atoms, sample["name"], recipe.cutoff, coverage))
            if steps:
                trajectories.append(_hot_md(atoms, sample["name"], recipe.cutoff, coverage, steps, temperature))
            progress.advance(steps)
    return Probes(dimers, len(pairs), compressions, trajectories)


def _energies(calculator: Calculator, structures: Sequence[Atoms]) -> np.ndarray:
    """Return each structure's energy, or NaN where the model gives no finite one."""
    energies = np.full(len(structures), np.nan)
    for place, atoms in enumerate(structures):
        with suppress(InputError):
            energies[place] = calculator.get_potential_energy(atoms)
    return energies


def _dimer(
    calculator: Calculator, cutoff: float, state: dict[str, float], first: str, second: str, shortest: float | None
) -> Curve:
    """Return the energy of two atoms against their distance, with zero at the cutoff."""
    distances = np.geomspace(min(0.3, cutoff / 4), cutoff, 70)
    dimers = [Atoms([first, second], [[0, 0, 0], [0, 0, distance]], info=state) for distance in distances]
    energies = _energies(calculator, dimers)
    covered = None if shortest is None else (shortest, cutoff)
    return Curve(f"{first}–{second}", [first, second], distances, energies - energies[-1], covered)


def _compression(atoms: Atoms, name: str, cutoff: float, coverage: dict[str, Any]) -> Curve:
    """Return a frame's energy per atom against the scale of its lengths, with zero for the frame as it is."""
    structures = [
        Atoms(atoms.numbers, atoms.positions * scale, cell=atoms.cell * scale, pbc=atoms.pbc, info=atoms.info)
        for scale in _SCALES
    ]
    energies = _energies(atoms.calc, structures) / len(atoms)
    is_covered = [_is_covered(structure, cutoff, coverage) for structure in structures]
    covered_scales = _SCALES[is_covered]
    covered = (float(covered_scales.min()), float(_SCALES[-1])) if len(covered_scales) else None
    return Curve(name, sorted(set(atoms.symbols)), _SCALES, energies - energies[_SCALES == 1], covered)


def _is_covered(atoms: Atoms, cutoff: float, coverage: dict[str, Any]) -> bool:
    """Return whether no two atoms are closer, and none is more crowded, than in some training frame."""
    elements = list(coverage["crowding"])
    species = species_table(elements)[atoms.numbers]
    if (species < 0).any() or _closest_pair(atoms, cutoff, coverage).ratio < 1 - 1e-9:
        return False
    pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, cutoff)
    crowding = Crowding(elements, cutoff)(Graph.join([species], [pairs], torch.float64)).numpy()
    most_crowding = np.array(list(coverage["crowding"].values()))
    return bool((crowding <= most_crowding[species] + 1e-9).all())


def _closest_pair(atoms: Atoms, cutoff: float, coverage: dict[str, Any]) -> _ClosestPair:
    pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, cutoff)
    if not len(pairs.atoms):
        return _ClosestPair(np.inf, np.inf, "")
    symbols = sorted(set(atoms.symbols))
    species = species_table(symbols)[atoms.numbers]
    first, second = species[pairs.atoms.T]
    distances = np.linalg.norm(pairs.vectors, axis=1)
    ratios = distances / _shortest_distances(symbols, cutoff, coverage)[first, second]
    closest = ratios.argmin()
    elements = f"{symbols[first[closest]]}–{symbols[second[closest]]}"
    return _ClosestPair(float(ratios[closest]), float(distances[closest]), elements)


def _shortest_distances(symbols: list[str], cutoff: float, coverage: dict[str, Any]) -> np.ndarray:
    """Return the training frames' shortest distance for each two elements. If two never met, that of any pair."""
    shortest_by_pair = {frozenset(pair): shortest for *pair, shortest in coverage["pairs"]}
    shortest_of_all = min(shortest_by_pair.values(), default=cutoff)
    table = np.empty((len(symbols), len(symbols)))
    for row, column in np.ndindex(table.shape):
        table[row, column] = shortest_by_pair.get(frozenset((symbols[row], symbols[column])), shortest_of_all)
    return table


def _hot_md(
    start: Atoms, name: str, cutoff: float, coverage: dict[str, Any], steps: int, temperature: float
) -> Trajectory:
    """Run MD from a frame with hot velocities. It is at constant energy, since a thermostat would hide a drift."""
    atoms = large_enough_for_md(start)
    atoms.calc = start.calc
    atoms.set_momenta(thermal_momenta(atoms, temperature, np.random.RandomState(0)))
    femtoseconds = femtoseconds_for(atoms)
    trajectory = Trajectory(name, len(atoms), temperature, femtoseconds)
    try:
        for _ in VelocityVerlet(atoms, femtoseconds * units.fs).irun(steps):
            potential_energy = atoms.get_potential_energy() / len(atoms)
            kinetic_energy = atoms.get_kinetic_energy() / len(atoms)
            if not trajectory.record(potential_energy, kinetic_energy, *_closest_pair(atoms, cutoff, coverage)):
                break
    except InputError:
        trajectory.failure = "the forces were no longer finite"
    return trajectory


def thermal_momenta(atoms: Atoms, temperature: float, random: np.random.RandomState) -> np.ndarray:
    """Return random momenta for a temperature in K, with the centre of mass at rest."""
    masses = atoms.get_masses()[:, None]
    momenta = random.normal(size=(len(atoms), 3)) * np.sqrt(masses * units.kB * temperature)
    return momenta - masses * momenta.sum(0) / masses.sum()


def femtoseconds_for(atoms: Atoms) -> float:
    """Return a safe time step."""
    return 0.5 if atoms.get_masses().min() < 4 else 1.0


def large_enough_for_md(atoms: Atoms) -> Atoms:
    """Return a copy that is doubled along its shortest periodic direction until it has enough atoms."""
    atoms = atoms.copy()
    while len(atoms) < _FEWEST_MD_ATOMS and atoms.pbc.any():
        periodic_lengths = np.where(atoms.pbc, atoms.cell.lengths(), np.inf)
        repeats = np.ones(3, dtype=int)
        repeats[periodic_lengths.argmin()] = 2
        atoms = atoms.repeat(repeats)
    return atoms
