"""Predicting a set of frames."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from hvdtrain.data import plan
from hvdtrain.data.batches import Batch, BatchBuilder, built_ahead
from hvdtrain.data.store import FrameSet
from hvdtrain.evaluation.memory import explained_memory
from hvdtrain.models.potential import Potential, Prediction
from hvdtrain.runtime.ranks import Ranks

# Enough to hide the cost of a call, and less than most training steps hold.
_EDGES_PER_BATCH = {"cpu": 6_000, "cuda": 50_000}


def edges_per_batch(device: torch.device, max_edges: int | None) -> int:
    usual = _EDGES_PER_BATCH[device.type]
    return min(usual, max_edges or usual)


def own_batches(frames: FrameSet, ranks: Ranks, max_edges: int | None) -> list[FrameSet]:
    """Whole batches are shared, so that a frame has the same company, and rounding, on any number of ranks."""
    batches = list(plan.micro_batches(frames, edges_per_batch(ranks.device, max_edges)))
    return [batches[place] for place in ranks.share(np.array([plan.costs(batch).sum() for batch in batches]))]


def predict_together(
    potential: Potential,
    frames: FrameSet,
    names: Sequence[str],
    build: BatchBuilder,
    ranks: Ranks,
    max_edges: int | None,
) -> dict[str, np.ndarray]:
    """On every rank, these predictions for all `frames`, whose rows must be ascending."""
    own = [
        (int(batch.frames.rows[0]), [prediction[name].tolist() for name in names])
        for batch, prediction in predict(potential, own_batches(frames, ranks, max_edges), build, everything=True)
    ]
    batches = [values for _, values in sorted(item for part in ranks.gather(own) for item in part)]
    return {name: np.concatenate([values[place] for values in batches]) for place, name in enumerate(names)}


def predict(
    potential: Potential, parts: Iterable[FrameSet], build: BatchBuilder, everything: bool = False
) -> Iterator[tuple[Batch, Prediction]]:
    """With `everything`, stress too for frames that have no such label."""
    potential.eval()
    for batch in built_ahead(partial(build, everything=everything), parts, build.threads):
        with explained_memory([batch.frames], potential.scale.device), torch.no_grad():
            batch = batch.to(potential.scale.device)
            prediction = potential(batch.graph, batch.volumes)
        yield batch, prediction
