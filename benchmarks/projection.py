"""A projection, not a measurement, of how mptrj training would scale to many ranks."""

import numpy as np

from benchmarks.common import CUTOFF, data_file
from hvdtrain.config.loading import load_config
from hvdtrain.data import plan
from hvdtrain.data.dataset import load_dataset
from hvdtrain.distributed.sampler import assign_by_cost
from hvdtrain.models.building import Recipe
from hvdtrain.ranks import RankHooks

FRAMES_PER_RANK = 8
RANK_COUNTS = [2**power for power in range(1, 11)]
LATENCY = 50e-6  # seconds per hop of the ring: TCP between nodes
BANDWIDTH = 1.25e9  # bytes per second: 10 Gbit/s
NEGOTIATION = 1e-3  # seconds: one of Horovod's cycles

_STEPS = 40


def efficiencies(one_rank_epoch: float) -> dict[str, list[float]]:
    """For each of RANK_COUNTS, the speed over that of as many independent ranks.

    A step takes its slowest rank's cost, at the measured seconds per unit of cost, plus one ring allreduce. Batches
    are drawn from the real frames with replacement, since a large one needs more than there are.
    """
    data = {"train": data_file("mptrj"), "validation": 0}
    config = load_config({"output": "unused", "data": data, "model": {"cutoff": CUTOFF}})
    dataset = load_dataset(config, RankHooks())
    costs = plan.costs(dataset.train)
    costs = costs * one_rank_epoch / costs.sum()
    model = Recipe.from_config(config.model, "float32", dataset.statistics.elements, 1.0).build()
    gradient_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())

    random = np.random.RandomState(0)
    result: dict[str, list[float]] = {"balanced": [], "equal frame counts": []}
    for ranks in RANK_COUNTS:
        ring = NEGOTIATION + 2 * (ranks - 1) * (LATENCY + gradient_bytes / ranks / BANDWIDTH)
        batches = random.choice(costs, (_STEPS, ranks * FRAMES_PER_RANK))
        balanced = np.mean([np.bincount(assign_by_cost(batch, ranks), batch).max() for batch in batches])
        equal = batches.reshape(_STEPS, ranks, -1).sum(axis=2).max(axis=1).mean()
        for values, slowest in zip(result.values(), (balanced, equal), strict=True):
            values.append(float(batches.mean() * FRAMES_PER_RANK / (slowest + ring)))
    return result
