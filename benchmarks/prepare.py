"""Time and memory of preparing synthetic frames, beside ase.io.iread on the same file. Linux only.

    python -m benchmarks.prepare SCRATCH [--frames 100000 1000000]

A million frames take 3 GB as text and about twice that while they are prepared.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import numpy as np
import psutil
from ase.build import bulk

from benchmarks.common import horovodrun, memory
from hvdtrain.reporting.console import table

_TURNS = 3


def generate(path: Path, count: int) -> None:
    """Rattled copper with vacancies, 28 to 32 atoms. A thousand geometries recur, each time with a new energy."""
    random, lattice, bodies = np.random.RandomState(0), bulk("Cu", a=3.6, cubic=True).repeat(2).positions, []
    for _ in range(1000):
        sites = lattice[: random.randint(28, 33)]
        rows = np.hstack([sites + random.normal(0, 0.1, sites.shape), random.normal(0, 1, sites.shape)])
        bodies.append((len(rows), "".join("Cu" + "".join(f" {x:15.8f}" for x in row) + "\n" for row in rows)))
    header = 'Lattice="7.2 0.0 0.0 0.0 7.2 0.0 0.0 0.0 7.2" Properties=species:S:1:pos:R:3:forces:R:3'
    with path.open("w") as file:
        for frame in range(count):
            atoms, body = bodies[frame % len(bodies)]
            file.write(f'{atoms}\n{header} energy={-3.5 * atoms + random.normal():.8f} pbc="T T T"\n{body}')


def rank_main(config: str) -> None:
    """Prepare the data, train two steps, and report when each was done."""
    import hvdtrain
    from hvdtrain.data.store.cache import DataCache
    from hvdtrain.training.step import Stepper

    facts: dict[str, float] = {}
    real_open, real_step = DataCache.open, Stepper.step

    def timed_open(self: DataCache, patterns: list[str]) -> object:
        started = time.time()
        store = real_open(self, patterns)
        facts["prepare"] = time.time() - started
        return store

    def first_step(self: Stepper, batches: list, *more: object) -> object:
        if "first_step" not in facts:
            facts["first_step"] = time.time()
            for stored in (batches[0].frames.store.atoms, batches[0].frames.store.index):
                stored.view(np.uint8)[::4096].sum()  # touch every page, as an epoch does
            self._ranks.gather(None)
            maps = [m for m in psutil.Process().memory_maps() if m.path.endswith(".bin")]
            facts["store_rss"], facts["store_pss"] = sum(m.rss for m in maps), sum(m.pss for m in maps)
            facts["store_size"] = sum(Path(m.path).stat().st_size for m in maps)
            print("FACTS", json.dumps(facts), flush=True)
            self._ranks.gather(None)
        return real_step(self, batches, *more)

    DataCache.open, Stepper.step = timed_open, first_step
    hvdtrain.train(config)


def launch(ranks: int, data: Path, scratch: Path, cold: bool) -> dict[str, float]:
    for folder in ("run", "cache")[: 1 + cold]:
        shutil.rmtree(scratch / folder, ignore_errors=True)
    config = {
        "output": str(scratch / "run"),
        "device": "cpu",
        "data": {"train": str(data), "cache": str(scratch / "cache")},
        "training": {"batch_size": 4, "max_time": "1s"},
    }
    (scratch / "config.yaml").write_text(json.dumps(config))
    command = [*horovodrun(ranks), sys.executable, "-m", "benchmarks.prepare", "--rank", scratch]
    started, peak, next_search = time.time(), 0, 0.0
    with (scratch / "log").open("w") as log:
        job = psutil.Popen(list(map(str, command)), stdout=log, stderr=subprocess.STDOUT)
        workers: list[psutil.Process] = []
        while job.poll() is None:
            if time.time() > next_search:  # seldom, since a search takes CPU time from the ranks
                workers, next_search = job.children(recursive=True), time.time() + 2
            peak = max([peak, *(memory(worker, "RssAnon") for worker in workers)])
            time.sleep(0.1)
    output = (scratch / "log").read_text()
    if job.returncode:
        sys.exit(output)
    facts = [json.loads(line.partition("FACTS")[2]) for line in output.splitlines() if "FACTS" in line]
    return {
        "prepare": max(fact["prepare"] for fact in facts),
        "first_step": max(fact["first_step"] for fact in facts) - started,
        "private": peak,
        "copies": sum(fact["store_pss"] for fact in facts) / facts[0]["store_size"],
    }


def read_with_ase(data: Path, frames: int) -> dict[str, float]:
    started = time.time()
    assert sum(1 for _ in ase.io.iread(data)) == frames
    return {"read": time.time() - started}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--frames", type=int, nargs=2, default=[100_000, 1_000_000])
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    scratch, (few, many) = arguments.scratch.absolute(), arguments.frames
    if arguments.rank:
        return rank_main(str(scratch / "config.yaml"))

    scratch.mkdir(parents=True, exist_ok=True)
    data = scratch / "frames.xyz"
    generate(data, few)
    turns = [
        (read_with_ase(data, few), launch(1, data, scratch, cold=True), launch(2, data, scratch, cold=True))
        for _ in range(_TURNS)
    ]
    by_ase, one, two = (
        {name: statistics.median(run[name] for run in runs) for name in runs[0]} for runs in zip(*turns, strict=True)
    )
    ase_seconds = by_ase["read"]
    generate(data, many)
    large, warm = launch(2, data, scratch, cold=True), launch(2, data, scratch, cold=False)
    four = launch(4, data, scratch, cold=False)
    rows = [
        ["Measure", "Result"],
        [f"ase.io.iread, {few:,} frames", f"{ase_seconds:.1f} s"],
        [f"1 rank, {few:,} frames", f"{one['prepare']:.1f} s, {ase_seconds / one['prepare']:.2f}× ASE's speed"],
        [f"2 ranks, {few:,} frames", f"{two['prepare']:.1f} s, {one['prepare'] / two['prepare']:.2f}× 1 rank's"],
        [f"2 ranks, {many:,} frames", f"{large['prepare']:.1f} s, {large['prepare'] / two['prepare']:.1f}× as long"],
        ["Peak private memory of a rank", f"{two['private'] / 1e6:.0f} MB and {large['private'] / 1e6:.0f} MB"],
        ["... growth per frame", f"{(large['private'] - two['private']) / (many - few):.0f} bytes"],
        [f"Launch to first step, warm, 2 ranks, {many:,} frames", f"{warm['first_step']:.1f} s"],
        ["Copies of the store in memory, 4 ranks", f"{four['copies']:.2f}"],
    ]
    print(table(rows))
    data.unlink()
    shutil.rmtree(scratch / "cache")
    return None


if __name__ == "__main__":
    main()
