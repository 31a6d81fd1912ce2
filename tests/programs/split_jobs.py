"""Everything that splits a structure, in one launch: split_jobs.py DATA OUTPUT."""

import contextlib
import json
import sys
from pathlib import Path

import numpy as np
from ase import units
from ase.md.verlet import VelocityVerlet

import hvdtrain
from hvdtrain.cli import main as command
from hvdtrain.distributed.horovod_ranks import join_ranks
from tests import samples
from tests.programs import split_check
from tests.split_samples import awkward_structures


def config(data, output):
    """Twelve steps, in which frames of 12 and 64 atoms are split, beside smaller ones."""
    sections = {"model": {"layers": 3, "zbl": True}, "training": {"epochs": 2, "split_above": 130}}
    return samples.config(data, output, **sections)


def dynamics(calculator):
    """Fast atoms, so that ghosts and regions are renewed on the way, in a cell that shrinks."""
    atoms = awkward_structures()["triclinic"]
    atoms.set_velocities(np.tile([0.2, 0.1, 0.0], (len(atoms), 1)) / units.fs / 2)
    atoms.calc, steps = calculator, VelocityVerlet(atoms, units.fs)
    for _ in range(40):
        steps.step()
        atoms.set_cell(0.999 * atoms.cell.array, scale_atoms=True)
    return [atoms.positions.tolist(), atoms.get_stresses().tolist()]


def calculated(model, rank):
    calculator, results = hvdtrain.Calculator(model, "cpu", distributed=True), {}
    for name, atoms in awkward_structures().items():
        atoms.positions[0] += 5e-7 * min(rank, 1)  # as if by rounding; only rank 0's count
        calculator.calculate(atoms, ["stresses"])
        results[name] = {key: np.asarray(values).tolist() for key, values in calculator.results.items()}
    atoms = awkward_structures()["cluster"]
    atoms.positions[40] = atoms.positions[7]
    try:
        calculator.get_forces(atoms)
    except hvdtrain.InputError as error:
        results["refusal"] = str(error)
    return results | {"dynamics": dynamics(calculator)}


def main(data, output):
    ranks = join_ranks("cpu", timeout=200)
    model = hvdtrain.train(config(data, output / "run")).model
    for _ in range(2):  # each takes one step
        hvdtrain.train(config(data, output / "stopped"), ["training.max_time=0.001s"])
    (output / f"calculated{ranks.rank}.json").write_text(json.dumps(calculated(model, ranks.rank)))
    options = [
        "--json",
        "--set",
        "training.split_above=130",
        "--set",
        "device=cpu",
        "--predictions",
        f"{output}/out.xyz",
    ]
    with (output / f"evaluated{ranks.rank}.json").open("w") as file, contextlib.redirect_stdout(file):
        command(["evaluate", str(model), f"{data}/train.xyz", *options])
    if ranks.size == 3:
        print("compared", split_check.check(ranks))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
