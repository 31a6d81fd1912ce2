"""Trying a model beyond its training frames: dimers, compression and short hot MD."""

import itertools
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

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


class _TrialCalculator(Calculator):
    def _warn_of_core(self) -> None:
        """The trials go into the core on purpose."""


def probe(
    folder: Path, coverage: dict[str, Any], steps: int, temperature: float, device: str, trust_code: bool
) -> Probes:
    """`coverage` is the run's coverage.json, and is empty for a run that has none."""
    recipe = SavedModel.read(folder, trust_code).recipe
    calculator = cache(lambda head: _TrialCalculator(folder, device, trust_code=trust_code, head=head))
    unknown = ([*pair, None] for pair in itertools.combinations_with_replacement(recipe.elements, 2))
    pairs, samples = coverage.get("pairs") or list(unknown), coverage.get("samples", [])
    dimers = [_dimer(calculator(recipe.heads[0]), recipe.cutoff, *pair) for pair in pairs[:_MOST_DIMERS]]
    compressions, trajectories = [], []
    with Progress("Trying the model", len(samples) * steps) as progress:
        for sample in samples:
            atoms = Atoms(**sample["atoms"], calculator=calculator(sample["head"]))
            compressions.append(_compression(atoms, sample["name"], recipe.cutoff, coverage))
            if steps:
                trajectories.append(_hot_md(atoms, sample["name"], recipe.cutoff, coverage, steps, temperature))
            progress.advance(steps)
    return Probes(dimers, len(pairs), compressions, trajectories)


def _energies(calculator: Calculator, structures: Iterator[Atoms]) -> np.ndarray:
    def energy(atoms: Atoms) -> float:
        try:
            return calculator.get_potential_energy(atoms)
        except InputError:  # it is not finite
            return np.nan

    return np.array([energy(atoms) for atoms in structures])


def _dimer(calculator: Calculator, cutoff: float, first: str, second: str, shortest: float | None) -> Curve:
    distances = np.geomspace(min(0.3, cutoff / 4), cutoff, 70)
    energies = _energies(calculator, (Atoms([first, second], [[0, 0, 0], [0, 0, r]]) for r in distances))
    covered = None if shortest is None else (shortest, cutoff)
    return Curve(f"{first}–{second}", [first, second], distances, energies - energies[-1], covered)


def _compression(atoms: Atoms, name: str, cutoff: float, coverage: dict[str, Any]) -> Curve:
    scaled = [Atoms(atoms.numbers, atoms.positions * s, cell=atoms.cell * s, pbc=atoms.pbc) for s in _SCALES]
    energies = _energies(atoms.calc, iter(scaled)) / len(atoms)
    inside = _SCALES[[_is_covered(own, cutoff, coverage) for own in scaled]]
    covered = (float(inside.min()), float(_SCALES[-1])) if len(inside) else None
    return Curve(name, sorted(set(atoms.symbols)), _SCALES, energies - energies[_SCALES == 1], covered)


def _is_covered(atoms: Atoms, cutoff: float, coverage: dict[str, Any]) -> bool:
    """Whether no two atoms are closer, and none is more crowded, than in some training frame."""
    elements, pairs = list(coverage["crowding"]), find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, cutoff)
    species = species_table(elements)[atoms.numbers]
    if (species < 0).any() or _closest(atoms, cutoff, coverage)[0] < 1 - 1e-9:
        return False
    crowding = Crowding(elements, cutoff)(Graph.join([species], [pairs], torch.float64)).numpy()
    return bool((crowding <= np.array(list(coverage["crowding"].values()))[species] + 1e-9).all())


def _closest(atoms: Atoms, cutoff: float, coverage: dict[str, Any]) -> tuple[float, float, str]:
    """The least ratio of a distance to the training frames' shortest for its two elements, that distance, and those
    elements. For two that never met in training, the shortest distance of any pair counts."""
    pairs, symbols = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, cutoff), sorted(set(atoms.symbols))
    if not len(pairs.atoms):
        return np.inf, np.inf, ""
    known = {frozenset(pair): shortest for *pair, shortest in coverage["pairs"]}
    least = min(known.values(), default=cutoff)
    table = np.array([[known.get(frozenset((a, b)), least) for b in symbols] for a in symbols])
    (first, second), lengths = (
        species_table(symbols)[atoms.numbers][pairs.atoms.T],
        np.linalg.norm(pairs.vectors, axis=1),
    )
    ratios = lengths / table[first, second]
    worst = ratios.argmin()
    return float(ratios[worst]), float(lengths[worst]), f"{symbols[first[worst]]}–{symbols[second[worst]]}"


def _hot_md(
    start: Atoms, name: str, cutoff: float, coverage: dict[str, Any], steps: int, temperature: float
) -> Trajectory:
    """At constant energy, since a thermostat would hide a drift."""
    atoms = start.copy()
    while len(atoms) < _FEWEST_MD_ATOMS and atoms.pbc.any():
        atoms = atoms.repeat(1 + (np.arange(3) == np.argmin(np.where(atoms.pbc, atoms.cell.lengths(), np.inf))))
    atoms.calc, masses = start.calc, atoms.get_masses()[:, None]
    momenta = np.random.RandomState(0).normal(size=(len(atoms), 3)) * np.sqrt(masses * units.kB * temperature)
    atoms.set_momenta(momenta - masses * momenta.sum(0) / masses.sum())
    femtoseconds = 0.5 if masses.min() < 4 else 1.0
    run = Trajectory(name, len(atoms), temperature, femtoseconds)
    try:
        for _ in VelocityVerlet(atoms, femtoseconds * units.fs).irun(steps):
            potential, kinetic = atoms.get_potential_energy() / len(atoms), atoms.get_kinetic_energy() / len(atoms)
            if not run.record(potential, kinetic, *_closest(atoms, cutoff, coverage)):
                break
    except InputError:
        run.failure = "the forces were no longer finite"
    return run
