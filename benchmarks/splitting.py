"""Measures splitting one silicon crystal over ranks, with M and one thread for each process. Needs Linux.

python -m benchmarks.splitting [--parts memory ranks size]
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase.build import bulk

import hvdtrain
from benchmarks.common import REPOSITORY
from benchmarks.epochs import model_m
from benchmarks.release import silicon, spread
from benchmarks.release_turns import Job, take_turns

WORKER = Path(__file__).with_name("splitting_worker.py")


def memory(scratch: Path, turns: int) -> Iterator[str]:
    atoms = bulk("Si", cubic=True).repeat(10)
    atoms.rattle(0.05, seed=0)
    atoms.info["energy"], atoms.arrays["forces"] = 0.0, np.sin(atoms.positions)
    ase.io.write(scratch / "large.xyz", atoms)
    config = model_m(scratch / "large.xyz", 1, 100, "cpu")
    config["training"]["split_above"] = 100_000
    one, four = (take_turns({"": [Job(REPOSITORY, config, ranks)]}, 1, 1)[""]["memory"][-1] / 1e6 for ranks in (1, 4))
    yield f"Peak memory above idle for 8,000 atoms: {one:.0f} MB on 1 rank, {four:.0f} MB on 4: {four / one:.1%}"


def force_job(scratch: Path, cells: tuple[int, int, int], ranks: int = 1) -> Job:
    if not (scratch / "run").exists():
        hvdtrain.train(silicon(scratch) | {"output": str(scratch / "run")})
    return Job(REPOSITORY, {"model": str(scratch / "run"), "cells": cells}, ranks, "forces", WORKER)


def ranks(scratch: Path, turns: int) -> Iterator[str]:
    jobs = {"apart": [force_job(scratch, (10, 10, 10))] * 2, "together": [force_job(scratch, (20, 10, 10), 2)]}
    apart, together = (np.array(side["seconds"]) for side in take_turns(jobs, 3, turns).values())
    yield (
        f"A force call on 16,000 atoms: {spread(together, '.2f', ' s')} on 2 ranks, and {spread(apart, '.2f', ' s')} "
        f"for two processes with 8,000 each: {spread(apart / together, '.0%')}"
    )


def size(scratch: Path, turns: int) -> Iterator[str]:
    jobs = {str(8 * np.prod(cells)): [force_job(scratch, cells)] for cells in ((10, 10, 13), (20, 25, 25))}
    results = take_turns(jobs, 1, turns)
    per_atom = {atoms: 1e6 * np.array(own["seconds"]) / int(atoms) for atoms, own in results.items()}
    for atoms, own in results.items():
        time, peak = spread(per_atom[atoms], ".0f", " µs"), own["memory"][-1] / 1e9
        yield f"{int(atoms):,} atoms: {time} an atom, and {peak:.2f} GB for the whole process"
    small, large = per_atom.values()
    yield f"Time per atom, the larger over the smaller: {spread(large / small, '.2f')}"


def main() -> None:
    parts = {part.__name__: part for part in (memory, ranks, size)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts:
            print(*parts[part](Path(scratch), arguments.turns), sep="\n", flush=True)


if __name__ == "__main__":
    main()
