"""Training steps and MD steps of M, on one thread."""

import sys
from collections.abc import Iterator

import numpy as np
from ase import units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet

import hvdtrain
from benchmarks.harness import Config, Options
from benchmarks.inputs import BPA, FORMS, MPTRJ, data_file, model_m, silicon_model
from benchmarks.turns import Program, Tick, take_turns


def training_steps(options: Options) -> Iterator[str]:
    """The time and memory of a training step on crystals and on molecules, in both forms."""
    cases = [("8 MPtrj crystals with stress", MPTRJ, 8, 16), ("5 frames of 3BPA", BPA, 5, 32)]
    for title, name, batch_size, steps in cases:
        data = data_file(name, options)
        contenders = {label: [Program(model_m(data, batch_size, options, **form))] for label, form in FORMS.items()}
        for label, timing in take_turns(contenders, steps, options).items():
            yield f"{title}, {label}: {timing}, and {timing.added_memory / 1e6:.0f} MB above an idle process"


def md_steps(options: Options) -> Iterator[str]:
    """An MD step of 1,000 silicon atoms in ASE."""
    cells = options.size(5, quick=2)
    config = {"model": silicon_model(options), "device": options.device, "cells": cells}
    timings = take_turns({"md": [Program(config, run_md)]}, 6, options)
    yield f"{8 * cells**3:,} atoms: {timings['md']}"


def run_md(config: Config, tick: Tick) -> None:
    """Take Verlet steps of 1 fs from 300 K."""
    atoms = bulk("Si", cubic=True).repeat(config["cells"])
    thermal_speeds = np.sqrt(300 * units.kB / atoms.get_masses()[:, None])
    atoms.set_velocities(thermal_speeds * np.random.RandomState(0).normal(size=(len(atoms), 3)))
    atoms.calc = hvdtrain.Calculator(config["model"], config["device"], "fused")
    dynamics = VelocityVerlet(atoms, units.fs)
    while atoms.get_temperature() < 1000:
        tick()
        dynamics.step()
    sys.exit("The crystal has heated up, so its steps are not those of a real simulation.")
