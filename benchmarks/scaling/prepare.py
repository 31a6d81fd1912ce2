"""The time and memory of preparing synthetic frames. A million take 3 GB as text, and twice that meanwhile."""

import json
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import ase.io
import numpy as np
import psutil
from ase.build import bulk

import hvdtrain
from benchmarks.harness import Job, Options, after_each_update, spread, write_config
from hvdtrain.data.store.cache import DataCache


class Launch(NamedTuple):
    prepare_seconds: float
    first_step_seconds: float  # from the launch to the end of that step
    private_memory: int  # the peak of any rank, in bytes
    store_copies: float  # in the memory of all ranks together


def prepare_data(options: Options) -> Iterator[str]:
    """Preparing 100,000 and 1,000,000 frames, beside `ase.io.iread`, which only parses."""
    few, many = options.size((100_000, 1_000_000), quick=(100, 300))
    data = options.folder / "frames.xyz"
    _write_copper(data, few)
    by_ase, one_rank, two_ranks = np.zeros((3, options.turns))
    for turn in range(options.turns):
        by_ase[turn] = _ase_seconds(data)
        one_rank[turn] = _launch(data, 1, cached=False).prepare_seconds
        small = _launch(data, 2, cached=False)
        two_ranks[turn] = small.prepare_seconds
    yield f"{few:,} frames, ase.io.iread: {spread(by_ase, '.1f', ' s')}"
    yield f"  1 rank: {spread(one_rank, '.1f', ' s')}, {spread(by_ase / one_rank, '.2f', '×')} ASE's speed"
    yield f"  2 ranks: {spread(two_ranks, '.1f', ' s')}, {spread(one_rank / two_ranks, '.2f', '×')} that of 1 rank"

    _write_copper(data, many)
    large = _launch(data, 2, cached=False)
    growth = (large.private_memory - small.private_memory) / (many - few)
    ratio = large.prepare_seconds / np.median(two_ranks)
    yield f"{many:,} frames, 2 ranks: {large.prepare_seconds:.1f} s, {ratio:.1f}× as long"
    yield f"  growth of a rank's private memory: {growth:.0f} bytes for each frame"
    yield f"  from launch to the first step, from the cache: {_launch(data, 2, cached=True).first_step_seconds:.1f} s"
    ranks = options.size(4, quick=2)
    yield f"  copies of the store in memory, with {ranks} ranks: {_launch(data, ranks, cached=True).store_copies:.2f}"
    data.unlink()
    shutil.rmtree(options.folder / "cache")


def _write_copper(path: Path, count: int) -> None:
    """Write rattled cells of 28 to 32 atoms. A thousand geometries recur, each time with a new energy."""
    random = np.random.RandomState(0)
    lattice = bulk("Cu", a=3.6, cubic=True).repeat(2).positions
    line = "Cu" + " {:15.8f}" * 6 + "\n"
    geometries = []
    for _ in range(1000):
        sites = lattice[: random.randint(28, 33)]
        rows = np.hstack([sites + random.normal(0, 0.1, sites.shape), random.normal(0, 1, sites.shape)])
        geometries.append((len(rows), "".join(line.format(*row) for row in rows)))
    header = 'Lattice="7.2 0.0 0.0 0.0 7.2 0.0 0.0 0.0 7.2" Properties=species:S:1:pos:R:3:forces:R:3'
    with path.open("w") as file:
        for frame in range(count):
            atoms, body = geometries[frame % len(geometries)]
            file.write(f'{atoms}\n{header} energy={-3.5 * atoms + random.normal():.8f} pbc="T T T"\n{body}')


def _ase_seconds(data: Path) -> float:
    started = time.perf_counter()
    for _ in ase.io.iread(data):
        pass
    return time.perf_counter() - started


def _launch(data: Path, ranks: int, cached: bool) -> Launch:
    folder = data.with_name("job")
    cache = data.with_name("cache")
    shutil.rmtree(folder, ignore_errors=True)
    if not cached:
        shutil.rmtree(cache, ignore_errors=True)
    training = {"batch_size": 4, "max_time": "1s"}
    write_config({"device": "cpu", "data": {"train": data, "cache": cache}, "training": training}, folder)
    started = time.time()
    private_memory = Job([sys.executable, "-m", __name__], folder, ranks).finish("RssAnon")
    reports = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return Launch(
        max(report["prepare_seconds"] for report in reports),
        max(report["first_step_time"] for report in reports) - started,
        private_memory,
        sum(report["share_of_store"] for report in reports),
    )


def _run_rank() -> None:
    """Train with the folder's config, and report to rankN.json after the first step."""

    class Trainer(hvdtrain.HorovodMixin, hvdtrain.Trainer):
        pass

    trainer = Trainer("config.yaml")
    report_file = Path(f"rank{trainer.rank}.json")
    real_open = DataCache.open
    stores = []
    report = {"prepare_seconds": 0.0}

    def timed_open(*arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        stores.append(real_open(*arguments, **keywords))
        report["prepare_seconds"] += time.perf_counter() - started
        return stores[-1]

    def after_step(*_: object) -> None:
        if report_file.exists():
            return
        report["first_step_time"] = time.time()
        for table in (stores[0].atoms, stores[0].index):
            table.view(np.uint8)[::4096].sum()  # touch every page, as an epoch does
        trainer.gather(None)
        maps = [entry for entry in psutil.Process().memory_maps() if entry.path.endswith(".bin")]
        store_size = sum(Path(entry.path).stat().st_size for entry in maps)
        report["share_of_store"] = sum(entry.pss for entry in maps) / store_size
        report_file.write_text(json.dumps(report))
        trainer.gather(None)

    with mock.patch.object(DataCache, "open", timed_open), after_each_update(after_step):
        trainer.train()


if __name__ == "__main__":
    _run_rank()
