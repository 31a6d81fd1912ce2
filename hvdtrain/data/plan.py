"""Which frames make up each step. The index alone decides, so every rank works it out by itself."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.distributed.sampler import assign_by_cost, epoch_order
from hvdtrain.geometry.regions import EDGES_PER_ATOM

_STEPS_SIMULATED = 200


def steps_per_epoch(frames: FrameSet, batch_size: int) -> int:
    return -(-len(frames) // batch_size)


def global_batches(frames: FrameSet, batch_size: int, seed: int, epoch: int, skip: int = 0) -> Iterator[FrameSet]:
    """An epoch's batches, after the first `skip`. The last may be short; no frame is dropped or repeated."""
    order = epoch_order(len(frames), seed, epoch)
    for start in range(skip * batch_size, len(frames), batch_size):
        yield frames[order[start : start + batch_size]]


def replayed(frames: FrameSet, batch_size: int, seed: int, step: int) -> FrameSet:
    """The frames that join a step. They take turns in passes of their own, whatever the length of an epoch."""
    passes, place = divmod(step, steps_per_epoch(frames, batch_size))
    return next(global_batches(frames, batch_size, seed, passes, skip=place))


def costs(frames: FrameSet) -> np.ndarray:
    return frames.column("edges") + EDGES_PER_ATOM * frames.column("atoms")


def micro_batches(frames: FrameSet, max_edges: int | None) -> Iterator[FrameSet]:
    """Runs of frames with at most `max_edges` edges. A larger frame goes alone."""
    ends = np.cumsum(np.maximum(frames.column("edges"), 1))
    start = 0
    while start < len(frames):
        limit = np.inf if max_edges is None else max_edges + (ends[start - 1] if start else 0)
        stop = max(start + 1, int(np.searchsorted(ends, limit, side="right")))
        yield frames[start:stop]
        start = stop


def balance(frames: FrameSet, batch_size: int, seed: int, ranks: int) -> float:
    """Mean over largest cost per rank, in the first steps of a run. At 1, no rank ever waits."""
    total = slowest = 0.0
    for batch in islice(global_batches(frames, batch_size, seed, epoch=0), _STEPS_SIMULATED):
        loads = np.bincount(assign_by_cost(cost := costs(batch), ranks), cost)
        total, slowest = total + loads.sum(), slowest + loads.max()
    return total / ranks / slowest
