"""Predicting a set of frames."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch

from hvdtrain.data import plan
from hvdtrain.data.batches import Batch, BatchBuilder, built_ahead
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.memory import explained_memory
from hvdtrain.models.potential import Potential, Prediction
from hvdtrain.models.splitting import is_per_atom, predict_batch
from hvdtrain.runtime.ranks import Ranks

# Enough to hide the cost of a call, and less than most training steps hold.
_EDGES_PER_BATCH = {"cpu": 6_000, "cuda": 50_000}


def edges_per_batch(device: torch.device, max_edges: int | None) -> int:
    """The size of the batches in which frames are predicted."""
    usual = _EDGES_PER_BATCH[device.type]
    return min(usual, max_edges or usual)


def own_batches(frames: FrameSet, build: BatchBuilder, ranks: Ranks, max_edges: int | None) -> list[FrameSet]:
    """This rank's batches of some frames, after the frames that all ranks take together.

    Whole batches are dealt, so that a frame has the same company, and the same rounding, on any number of ranks.
    """
    split_frames, others = build.set_aside_split(frames)
    batches = list(plan.micro_batches(others, edges_per_batch(ranks.device, max_edges)))
    costs = np.array([plan.costs(batch).sum() for batch in batches])
    return split_frames + [batches[place] for place in ranks.share(costs)]


def predict_together(
    potential: Potential,
    frames: FrameSet,
    names: Sequence[str],
    build: BatchBuilder,
    ranks: Ranks,
    max_edges: int | None,
) -> dict[str, np.ndarray]:
    """The named predictions for all `frames`, on every rank. The frames' rows must be ascending."""
    local: list[tuple[int, dict[str, list]]] = []  # each frame's row and its values
    batches = own_batches(frames, build, ranks, max_edges)
    for batch, prediction in predict(potential, batches, build, everything=True):
        sizes = batch.frames.column("atoms").tolist()
        by_frame = {name: prediction[name].split(sizes if is_per_atom(name) else 1) for name in names}
        for place, row in enumerate(batch.frames.rows.tolist()):
            local.append((row, {name: by_frame[name][place].tolist() for name in names}))
    by_row = dict(chain.from_iterable(ranks.gather(local)))
    return {name: np.concatenate([by_row[row][name] for row in sorted(by_row)]) for name in names}


def predict(
    potential: Potential, parts: Iterable[FrameSet], build: BatchBuilder, everything: bool = False
) -> Iterator[tuple[Batch, Prediction]]:
    """Yield the batch of each part with its prediction. Of a split frame, only one rank yields them.

    With `everything`, stress is predicted also for frames that have no such label.
    """
    potential.eval()
    for batch in built_ahead(partial(build, everything=everything), parts, build.threads):
        with explained_memory([batch.frames], potential.scale.device), torch.no_grad():
            batch = batch.to(potential.scale.device)
            prediction = predict_batch(potential, batch)
        if batch.counts_here:
            yield batch, prediction
