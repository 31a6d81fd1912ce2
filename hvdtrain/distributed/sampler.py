"""Global batches that depend only on the seed and the epoch, divided between ranks by cost."""

import heapq

import numpy as np


def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen, so a run resumes in the same order under any NumPy.
    return np.random.RandomState([seed, epoch]).permutation(count)


def assign_by_cost(costs: np.ndarray, ranks: int) -> np.ndarray:
    """The rank of each item: the costliest first, each to the rank with the least so far."""
    owners = np.empty(len(costs), dtype=np.int64)
    loads = [(0.0, 0, rank) for rank in range(ranks)]
    order = np.argsort(-np.asarray(costs, dtype=np.float64), kind="stable")
    for item in order:
        load, items, rank = loads[0]
        owners[item] = rank
        heapq.heapreplace(loads, (load + float(costs[item]), items + 1, rank))
    return owners
