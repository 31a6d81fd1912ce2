"""The one place that knows the private state of torch_runstats 0.2.0.

That state is `_state`, the mean (for RMS, the mean square), and `_n`, the counts. Both grow a row for each
new bin, so their shapes differ between ranks.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor
from torch_runstats import RunningStats

StatsState = tuple[Tensor, Tensor]  # means and counts


def get_state(stats: RunningStats) -> StatsState:
    return stats._state, stats._n


def with_state(stats: RunningStats, state: StatsState) -> RunningStats:
    """Return a copy of `stats` that holds `state`."""
    result = copy.copy(stats)
    result._state, result._n = state
    result._n_bins = len(result._n)
    return result


def merge_states(states: Iterable[StatsState], device: torch.device) -> StatsState:
    """Return the state that one process would have after all the samples, in float64 on `device`."""
    # A tensor from another rank must never be trusted to be on this rank's device.
    local_states = [(means.to(device), counts.to(device)) for means, counts in states]
    shape = max(counts.shape for _, counts in local_states)
    sums = torch.zeros(shape, dtype=torch.float64, device=device)
    total_counts = torch.zeros(shape, dtype=torch.int64, device=device)
    for means, counts in local_states:
        missing_bins = shape[0] - len(counts)
        padding = (0, 0) * (len(shape) - 1) + (0, missing_bins)  # torch lists the last axis first
        sums = sums + torch.nn.functional.pad(means.double() * counts, padding)
        total_counts = total_counts + torch.nn.functional.pad(counts, padding)
    return sums / total_counts.clamp(min=1), total_counts
