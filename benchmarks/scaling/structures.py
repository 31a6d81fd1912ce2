"""Large crystals of silicon with M, split over ranks or in one process."""

import math
from collections.abc import Iterator

import ase.io
import numpy as np
from ase.build import bulk

import hvdtrain
from benchmarks.harness import Config, Options, spread
from benchmarks.inputs import model_m, silicon, silicon_model
from benchmarks.turns import Program, Tick, take_turns


def split_memory(options: Options) -> Iterator[str]:
    """A rank's peak memory when training on one crystal of 8,000 atoms, with one rank and with four."""
    atoms = silicon(options.size(10, quick=3))
    ase.io.write(options.folder / "large.xyz", atoms)
    config = model_m(options.folder / "large.xyz", 1, options)
    config["training"]["split_above"] = options.size(100_000, quick=1000)
    for ranks in (1, options.size(4, quick=2)):
        timing = take_turns({"step": [Program(config, ranks=ranks)]}, 1, options)["step"]
        yield f"{len(atoms):,} atoms on {ranks} ranks: {timing.added_memory / 1e6:.0f} MB above an idle process"


def split_forces(options: Options) -> Iterator[str]:
    """A force call of two ranks on 16,000 atoms, beside two independent processes with 8,000 each."""
    side = options.size(10, quick=3)
    config = {"model": silicon_model(options), "device": options.device}
    contenders = {
        "apart": [Program(config | {"cells": (side, side, side)}, call_forces)] * 2,
        "together": [Program(config | {"cells": (2 * side, side, side)}, call_forces, ranks=2)],
    }
    apart, together = take_turns(contenders, 3, options).values()
    efficiency = spread(apart.seconds / together.seconds, ".0%")
    yield f"{16 * side**3:,} atoms: {apart} apart, {together} on two ranks, {efficiency}"


def large_structure(options: Options) -> Iterator[str]:
    """The time for each atom and the memory of a force call in one process, with 10,400 and 100,000 atoms."""
    config = {"model": silicon_model(options), "device": options.device}
    shapes = options.size([(10, 10, 13), (20, 25, 25)], quick=[(2, 2, 2), (3, 3, 3)])
    contenders = {str(cells): [Program(config | {"cells": cells}, call_forces)] for cells in shapes}
    per_atom = []
    for cells, timing in zip(shapes, take_turns(contenders, 1, options).values(), strict=True):
        atoms = 8 * math.prod(cells)
        per_atom.append(1e6 * timing.seconds / atoms)
        yield f"{atoms:,} atoms: {spread(per_atom[-1], '.0f', ' µs')} each, {timing.peak_memory / 1e9:.2f} GB in all"
    yield f"The larger's time for each atom over the smaller's: {spread(per_atom[1] / per_atom[0], '.2f', '×')}"


def call_forces(config: Config, tick: Tick) -> None:
    atoms = bulk("Si", cubic=True).repeat(config["cells"])
    atoms.calc = hvdtrain.Calculator(config["model"], config["device"], "fused", distributed=True)
    velocities = np.random.RandomState(0).normal(0, 0.003, atoms.positions.shape)  # Å a step, as in 1 fs at 300 K
    while True:
        tick()
        atoms.positions += velocities
        atoms.get_forces()
