"""Running errors, which merge exactly between ranks and across restarts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch_runstats import RunningStats

from hvdtrain.data.batches import Batch
from hvdtrain.data.frames import QUANTITIES
from hvdtrain.distributed import runstats
from hvdtrain.ranks import RankHooks
from hvdtrain.training.loss import Loss

# Bins. Forces have one for each element.
_FRAMES, _ENERGY, _STRESS, _FORCES = range(4)
# Columns. RunningStats reads NaN as 0, which would make a diverged model score best, so those are counted.
_ABSOLUTE, _SQUARE, _PENALTY, _NOT_FINITE = range(4)

_LARGEST_ERROR = 1e100  # its square can still be summed
_BATCHES_PER_UPDATE = 32  # an update of RunningStats costs the same for one batch as for many


class Metrics:
    def __init__(self, elements: Sequence[str], loss: Loss) -> None:
        self._elements, self._loss = elements, loss
        self._stats = RunningStats(dim=(4,))
        self._stats.to(dtype=torch.float64)
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, errors: np.ndarray, batch: Batch) -> None:
        bins = np.take([_ENERGY, _FORCES, _STRESS], batch.quantities)
        bins[batch.quantities == 1] += batch.species.repeat(3)
        keep, frames = batch.labelled, np.zeros(len(batch.frames))
        self._pending.append((errors[keep], batch.weights[keep], bins[keep]))
        self._pending.append((frames, frames, np.full(len(frames), _FRAMES)))
        if len(self._pending) >= 2 * _BATCHES_PER_UPDATE:
            self._update()

    def merged_state(self, ranks: RankHooks) -> runstats.StatsState:
        self._update()
        return runstats.get_state(ranks.merge_stats(self._stats))

    def restore(self, state: runstats.StatsState) -> None:
        """On one process only, or the merged samples would count once for each."""
        self._stats = runstats.with_state(self._stats, state)

    def summary(self, ranks: RankHooks) -> dict[str, Any]:
        """The errors over all ranks' frames so far. None stands for no label, or for a diverged model."""
        means, counts = (tensor.numpy() for tensor in self.merged_state(ranks))
        missing = _FORCES + len(self._elements) - len(counts)
        sums, counts = np.pad(means * counts, ((0, missing), (0, 0))), np.pad(counts[:, 0], (0, missing))
        groups = [slice(_ENERGY, _ENERGY + 1), slice(_FORCES, None), slice(_STRESS, _STRESS + 1)]
        totals = np.array([sums[group].sum(axis=0) for group in groups])
        labels = np.array([counts[group].sum() for group in groups])

        loss = float(self._loss.factors(labels) @ totals[:, _PENALTY])
        record: dict[str, Any] = {
            "frames": int(counts[_FRAMES]),
            "loss": loss if labels.any() and not totals[:, _NOT_FINITE].any() else None,
        }
        for quantity, total, count in zip(QUANTITIES, totals, labels, strict=True):
            record |= _errors(quantity, total, count)
        by_element = zip(self._elements, sums[_FORCES:], counts[_FORCES:], strict=True)
        record["elements"] = {symbol: _errors("forces", total, n) for symbol, total, n in by_element if n}
        return record

    def _update(self) -> None:
        if not self._pending:
            return
        errors, weights, bins = (torch.from_numpy(np.concatenate(part)) for part in zip(*self._pending, strict=True))
        self._pending.clear()
        finite = errors.abs() < _LARGEST_ERROR
        errors = errors.where(finite, 0)
        columns = [errors.abs(), errors.square(), self._loss.penalties(errors) * weights, (~finite).double()]
        self._stats.accumulate_batch(torch.stack(columns, dim=1), accumulate_by=bins)


def _errors(quantity: str, total: np.ndarray, count: int) -> dict[str, float | None]:
    known = count and not total[_NOT_FINITE]
    return {
        f"{quantity}_mae": float(total[_ABSOLUTE] / count) if known else None,
        f"{quantity}_rmse": math.sqrt(max(0, total[_SQUARE]) / count) if known else None,
    }
