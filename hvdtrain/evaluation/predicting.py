"""Predicting a set of frames."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from hvdtrain.data.batches import Batch, BatchBuilder, built_ahead
from hvdtrain.data.store import FrameSet
from hvdtrain.evaluation.memory import explained_memory
from hvdtrain.models.potential import Potential, Prediction

# Enough to hide the cost of a call, and less than most training steps hold.
_EDGES_PER_BATCH = {"cpu": 6_000, "cuda": 50_000}


def edges_per_batch(device: torch.device, max_edges: int | None) -> int:
    usual = _EDGES_PER_BATCH[device.type]
    return min(usual, max_edges or usual)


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
