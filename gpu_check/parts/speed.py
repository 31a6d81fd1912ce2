"""Whole training steps of the default model in float32, with the fused kernels and with plain torch."""

import gc
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from ase import Atoms

from gpu_check.check import Check
from gpu_check.report import table
from gpu_check.samples import large_frames, small_frames
from gpu_check.training import configure, train


def run(check: Check) -> None:
    warm_up, timed = (5, 30) if check.on_gpu else (2, 3)  # a large plain step takes seconds on a CPU
    check.note(
        f"Each figure is the median and range of {timed} steps of the default model in float32, after {warm_up} to "
        "warm up. A step includes the wait for its batch, and the update."
    )
    rows, complete = [], True
    try:
        for batch in (small_frames()[:10], large_frames(8)):
            for kernels in ("fused", "torch"):
                with _watched_replays() as replay:
                    times = 1000 * _step_seconds(check, batch, kernels, warm_up + timed)[warm_up - 1 :]
                graphs = "yes" if replay.call_count > 1 else "no"  # the first replay is only a comparison
                complete &= len(times) == timed
                atoms, median = sum(map(len, batch)), np.median(times)
                memory = f"{torch.cuda.max_memory_allocated() / 1e6:.0f}" if check.on_gpu else ""
                spread = f"{median:.1f} ({times.min():.1f} to {times.max():.1f})"
                rows.append([atoms, kernels, graphs, spread, f"{1000 * atoms / median:.0f}", memory])
    finally:  # the last case may run out of memory
        columns = ["Atoms in a batch", "Kernels", "CUDA graphs", "ms per step", "Atoms per second", "GPU memory, MB"]
        check.note(table(columns, rows))
    check.expect("no step was skipped for a gradient that is not finite", complete)


def _watched_replays() -> Any:
    graph = torch.cuda.CUDAGraph
    return mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay)


def _step_seconds(check: Check, batch: Sequence[Atoms], kernels: str, steps: int) -> np.ndarray:
    """From the end of each step to the end of the next. All are in one epoch, so nothing is saved between them."""
    name = f"{kernels}-{sum(map(len, batch))}"
    config = configure(name, [*batch] * steps, check.device, kernels, batch_size=len(batch), epochs=1)
    ends: list[float] = []

    def clock(_: object) -> None:
        if check.on_gpu:
            torch.cuda.synchronize()
            if not ends:  # what earlier runs left behind is no part of this one's peak
                gc.collect()
                torch.cuda.reset_peak_memory_stats()
        ends.append(time.perf_counter())

    train(config, clock)
    return np.diff(ends)
