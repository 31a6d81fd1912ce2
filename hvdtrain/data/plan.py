"""Which frames make up each step. The index alone decides, so every rank works it out by itself."""

import math
from collections.abc import Iterator

import numpy as np

from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.distributed.sampler import epoch_order
from hvdtrain.geometry.regions import EDGES_PER_ATOM


def steps_per_epoch(frames: FrameSet, batch_size: int) -> int:
    return math.ceil(len(frames) / batch_size)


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
    """The work of each frame, in edges."""
    return frames.column("edges") + EDGES_PER_ATOM * frames.column("atoms")


def micro_batches(frames: FrameSet, max_edges: int | None) -> Iterator[FrameSet]:
    """Yield runs of frames with at most `max_edges` edges. A larger frame goes alone."""
    edges_before = np.cumsum(np.append(0, np.maximum(frames.column("edges"), 1)))
    start = 0
    while start < len(frames):
        limit = np.inf if max_edges is None else edges_before[start] + max_edges
        stop = max(start + 1, int(np.searchsorted(edges_before, limit, side="right")) - 1)
        yield frames[start:stop]
        start = stop
