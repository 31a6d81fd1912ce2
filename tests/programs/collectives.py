"""Each rank checks the collectives against NumPy: collectives.py [unpatched]."""

import sys
from unittest import mock

import numpy as np
import torch

from hvdtrain.distributed.direct import Direct
from hvdtrain.distributed.horovod_ranks import join_ranks


def check(ranks, seed, dtype):
    """Every rank draws all ranks' data. Some have no rows, and a sum can be shorter than the number of ranks."""
    random, rank = np.random.RandomState(seed), ranks.rank
    summands = random.randint(-99, 99, (ranks.size, random.choice([1, 2, 50, 100_003]))).astype(dtype)
    np.testing.assert_array_equal(ranks.sum(torch.tensor(summands[rank])), summands.sum(0))

    counts = random.choice([0, 1, 7, 5000], ranks.size)
    whole = random.normal(size=(counts.sum(), 3)).astype(dtype)
    owners = np.arange(ranks.size).repeat(counts)
    rows = torch.tensor(np.where(owners[:, None] == rank, whole, np.nan))
    ranks.fill_in(rows, counts.tolist())
    np.testing.assert_array_equal(rows, whole)

    counts = random.choice([0, 1, 900], (ranks.size, ranks.size))  # by sender and receiver
    parts = [[random.normal(size=(count, 2)).astype(dtype) for count in row] for row in counts]
    arrived = ranks.all_to_all(torch.tensor(np.vstack(parts[rank])), counts[rank].tolist(), counts[:, rank].tolist())
    np.testing.assert_array_equal(arrived, np.vstack([row[rank] for row in parts]))

    assert ranks.gather("é" * rank) == ["é" * other for other in range(ranks.size)]


def main():
    ranks = join_ranks("cpu")
    for seed in range(12):
        check(ranks, seed, [np.float32, np.float64][seed % 2])
    rounded = ranks.sum(torch.tensor(np.random.RandomState(ranks.rank).normal(size=99), dtype=torch.float32))
    assert len({tuple(values) for values in ranks.gather(rounded.tolist())}) == 1, "the ranks' sums differ in rounding"
    print("all agree", flush=True)


def unpatched(direct, hvd):
    direct.is_built = direct.works_on_host = False


if __name__ == "__main__":
    with mock.patch.object(Direct, "__init__", unpatched if sys.argv[1:] else Direct.__init__):
        main()
