"""The time of a collective between two local ranks. This file is also the program that those ranks run."""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.harness import Job, Options, spread
from hvdtrain.distributed.horovod_ranks import join_ranks

_SIZES = {"small": 16, "large": 175_000}  # numbers in float32; the default model has about as many weights
_CALLS = 100


class Link(NamedTuple):
    """The cost of one round of messages between ranks."""

    latency: float  # seconds
    seconds_per_byte: float

    def seconds(self, collective: str, size: int, ranks: int) -> float:
        """The time of a `fill_in` or a `sum` of `size` bytes, by the rounds of direct_collectives.h."""
        one_way = math.ceil(math.log2(ranks)) * self.latency + size * (ranks - 1) / ranks * self.seconds_per_byte
        return 2 * one_way if collective == "sum" else one_way


def beside_gloo(options: Options) -> Iterator[str]:
    """A sum between two local ranks, beside torch.distributed with Gloo."""
    times = _measure(options.folder / "job", options)
    for size, count in _SIZES.items():
        ours, theirs = (1e3 * np.array(times[f"{name} {size}"]) for name in ("hvdtrain", "torch"))
        ratio = spread(ours / theirs, ".2f")
        yield f"{count:,} numbers: {spread(ours, '.2f', ' ms')}, Gloo {spread(theirs, '.2f', ' ms')}, ratio {ratio}"


def measure_link(folder: Path, options: Options, prefix: Sequence[str] = ()) -> Link:
    """Fit the cost of a round to a small and a large sum. On two ranks, each has two rounds with half the bytes."""
    times = _measure(folder, options, prefix)
    small, large = (statistics.median(times[f"hvdtrain {size}"]) for size in _SIZES)
    return Link(small / 2, (large - small) / (4 * _SIZES["large"]))


def _measure(folder: Path, options: Options, prefix: Sequence[str] = ()) -> dict[str, list[float]]:
    folder.mkdir()
    Job([sys.executable, "-m", __name__, options.turns], folder, ranks=2, prefix=prefix).finish()
    return json.loads((folder / "times.json").read_text())


def _seconds_per_call(collective: Callable[[torch.Tensor], object], values: torch.Tensor) -> float:
    collective(values)  # brings the ranks into step
    started = time.perf_counter()
    for _ in range(_CALLS):
        collective(values)
    return (time.perf_counter() - started) / _CALLS


def _run_rank(turns: int) -> None:
    ranks = join_ranks("cpu")
    meeting = torch.distributed.FileStore("meeting", 2)
    torch.distributed.init_process_group("gloo", store=meeting, world_size=2, rank=ranks.rank)
    times: dict[str, list[float]] = {}
    for _ in range(turns):
        for size, count in _SIZES.items():
            for name, collective in {"hvdtrain": ranks.sum, "torch": torch.distributed.all_reduce}.items():
                times.setdefault(f"{name} {size}", []).append(_seconds_per_call(collective, torch.zeros(count)))
    torch.distributed.destroy_process_group()
    if ranks.is_writer:
        Path("times.json").write_text(json.dumps(times))


if __name__ == "__main__":
    _run_rank(int(sys.argv[1]))
