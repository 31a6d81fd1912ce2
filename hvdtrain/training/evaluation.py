"""Predicting a set of frames with all ranks."""

from collections.abc import Iterator
from functools import partial

import torch

from hvdtrain.data import plan
from hvdtrain.data.batches import Batch, BatchBuilder, built_ahead
from hvdtrain.data.store import FrameSet
from hvdtrain.models.potential import Potential, Prediction
from hvdtrain.ranks import RankHooks

# Enough to hide the cost of a call, and less than most training steps hold.
_EDGES_PER_BATCH = {"cpu": 6_000, "cuda": 50_000}


def predict_share(
    potential: Potential,
    frames: FrameSet,
    build: BatchBuilder,
    ranks: RankHooks,
    max_edges: int | None = None,
    stress: bool = False,
) -> Iterator[tuple[Batch, Prediction]]:
    """Predictions for this process's part of `frames`, in their order."""
    device = potential.scale.device
    limit = min(_EDGES_PER_BATCH[device.type], max_edges or _EDGES_PER_BATCH[device.type])
    potential.eval()
    parts = plan.micro_batches(frames[ranks.share(plan.costs(frames))], limit)
    for batch in built_ahead(partial(build, stress=stress), parts, build.threads):
        batch = batch.to(device)
        with torch.no_grad():
            prediction = potential(batch.graph, batch.volumes)
        yield batch, prediction
