"""Predicting a set of frames."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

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
    usual = _EDGES_PER_BATCH[device.type]
    return min(usual, max_edges or usual)


def own_batches(frames: FrameSet, build: BatchBuilder, ranks: Ranks, max_edges: int | None) -> list[FrameSet]:
    """Whole batches are shared, so that a frame has the same company, and rounding, on any number of ranks."""
    split, frames = build.set_aside_split(frames)
    batches = list(plan.micro_batches(frames, edges_per_batch(ranks.device, max_edges)))
    return split + [batches[place] for place in ranks.share(np.array([plan.costs(batch).sum() for batch in batches]))]


def predict_together(
    potential: Potential,
    frames: FrameSet,
    names: Sequence[str],
    build: BatchBuilder,
    ranks: Ranks,
    max_edges: int | None,
) -> dict[str, np.ndarray]:
    """On every rank, these predictions for all `frames`, whose rows must be ascending."""
    own: list[tuple] = []
    for batch, prediction in predict(potential, own_batches(frames, build, ranks, max_edges), build, everything=True):
        sizes = batch.frames.column("atoms").tolist()
        by_frame = [prediction[name].split(sizes if is_per_atom(name) else 1) for name in names]
        own += zip(batch.frames.rows.tolist(), *([part.tolist() for part in parts] for parts in by_frame), strict=True)
    results = sorted(item for part in ranks.gather(own) for item in part)
    return {name: np.concatenate([values[place] for values in results]) for place, name in enumerate(names, 1)}


def predict(
    potential: Potential, parts: Iterable[FrameSet], build: BatchBuilder, everything: bool = False
) -> Iterator[tuple[Batch, Prediction]]:
    """With `everything`, stress too for frames that have no such label. Only one rank is given a split frame."""
    potential.eval()
    for batch in built_ahead(partial(build, everything=everything), parts, build.threads):
        with explained_memory([batch.frames], potential.scale.device), torch.no_grad():
            batch = batch.to(potential.scale.device)
            prediction = predict_batch(potential, batch)
        if batch.counts_here:
            yield batch, prediction
