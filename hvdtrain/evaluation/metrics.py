"""Errors as plain sums, which add up exactly between ranks and across restarts."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hvdtrain.data.batches import Batch
from hvdtrain.data.store.prepared import Store
from hvdtrain.evaluation.loss import Loss
from hvdtrain.models.recipe import Recipe
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import TARGETS, Target

WORST_FRAMES = 10

# What is summed over the labels. A prediction that is not finite leaves NaN, so a diverged model never scores best.
_COUNT, _ABSOLUTE, _SQUARE, _PENALTY = range(4)
_LARGEST_ERROR = 1e100  # its square can still be summed

# For one way of grouping: `frames` (groups,), and by target the sums (groups, 4).
Sums = dict[str, np.ndarray]


class Metrics:
    """Over all frames, by element and by head. Given their `store`, also by file and config_type, with the worst
    frames."""

    def __init__(self, recipe: Recipe, loss: Loss | None = None, store: Store | None = None) -> None:
        self._loss, self._store = loss, store
        self._groups = {"all": [""], "elements": recipe.elements}
        if len(recipe.heads) > 1:
            self._groups["heads"] = recipe.heads
        if store is not None:
            self._groups |= {"files": [str(path) for path in store.paths], "config_types": store.config_types}
        self._sums = {kind: np.zeros((len(names), len(TARGETS), 4)) for kind, names in self._groups.items()}
        self._frames = {kind: np.zeros(len(names)) for kind, names in self._groups.items()}
        self._worst: dict[str, list[tuple[float, int]]] = {target.name: [] for target in TARGETS}
        self._resumed: Mapping[str, Sums] = {}

    def add(self, errors: np.ndarray, batch: Batch) -> None:
        frames, elements = batch.frames, len(self._groups["elements"])
        counted = ~frames.column("isolated")
        keep = batch.labelled & counted[batch.frame_index]
        errors = np.where(np.abs(errors) < _LARGEST_ERROR, errors, np.nan)[keep]
        penalties = self._loss.penalties(torch.from_numpy(errors)).numpy() if self._loss else 0
        terms = [None, np.abs(errors), np.square(errors), penalties * batch.weights[keep]]

        def sums_by(groups: np.ndarray, count: int) -> np.ndarray:
            bins = groups[keep] * len(TARGETS) + batch.target_index[keep]
            return np.stack([np.bincount(bins, term, count * len(TARGETS)) for term in terms], 1).reshape(count, -1, 4)

        self._sums["elements"] += sums_by(batch.species_index + 1, elements + 1)[1:]
        present = np.zeros((len(frames), elements + 1), dtype=bool)
        present[batch.frame_index, batch.species_index] = True
        self._frames["elements"] += present[counted, :elements].sum(axis=0)

        by_frame, groupings = sums_by(batch.frame_index, len(frames)), {"all": np.zeros(len(frames), dtype=int)}
        if "heads" in self._groups:
            groupings["heads"] = frames.head_index(self._groups["heads"])
        if self._store is not None:
            groupings |= {"files": self._store.file_of(frames.rows), "config_types": frames.column("config_type")}
            self._note_worst(frames.rows, by_frame)
        for kind, groups in groupings.items():
            np.add.at(self._sums[kind], groups, by_frame)
            np.add.at(self._frames[kind], groups, counted)

    def merged(self, ranks: Ranks) -> dict[str, Sums]:
        """Over all ranks' frames so far, by kind of group. This is what a checkpoint keeps."""
        own: dict[str, Any] = {kind: [self._frames[kind].tolist(), self._sums[kind].tolist()] for kind in self._groups}
        parts, merged = ranks.gather(own, time_limit=self._loss is not None), {}
        for kind in self._groups:
            frames, sums = (np.sum([part[kind][place] for part in parts], axis=0) for place in (0, 1))
            merged[kind] = {"frames": frames} | {target.name: sums[:, n] for n, target in enumerate(TARGETS)}
            for name, earlier in self._resumed.get(kind, {}).items():
                merged[kind][name] += earlier
        return merged

    def resume(self, merged: Mapping[str, Sums]) -> None:
        self._resumed = merged

    def record(self, ranks: Ranks) -> dict[str, Any]:
        """For metrics.jsonl. None stands for no label, or for a diverged model."""
        merged, per_atom = self.merged(ranks), [target for target in TARGETS if target.per_atom]
        elements = {
            symbol: _errors(merged["elements"], group, per_atom)
            for group, symbol in enumerate(self._groups["elements"])
            if any(merged["elements"][target.name][group, _COUNT] for target in per_atom)
        }
        record = self._with_loss(merged["all"], 0) | {"elements": elements}
        if "heads" in merged:
            sums, heads = merged["heads"], enumerate(self._groups["heads"])
            record["heads"] = {name: self._with_loss(sums, group) for group, name in heads if sums["frames"][group]}
        return record

    def _with_loss(self, sums: Sums, group: int) -> dict[str, Any]:
        assert self._loss is not None
        totals = {target.name: sums[target.name][group] for target in TARGETS}
        terms = [self._loss.weights[name] / own[_COUNT] * own[_PENALTY] for name, own in totals.items() if own[_COUNT]]
        loss = _finite(sum(terms)) if terms else None
        return {"frames": int(sums["frames"][group]), "loss": loss} | _errors(sums, group, TARGETS)

    def breakdown(self, ranks: Ranks) -> dict[str, Any]:
        """For `hvdtrain evaluate` and the report."""
        assert self._store is not None
        merged = self.merged(ranks)

        def errors(kind: str, group: int) -> dict[str, Any]:
            return {"frames": int(merged[kind]["frames"][group])} | _errors(merged[kind], group, TARGETS)

        result = errors("all", 0)
        for kind in (kind for kind in ("heads", "files", "config_types", "elements") if kind in merged):
            names = enumerate(self._groups[kind])
            result[kind] = {name: errors(kind, group) for group, name in names if merged[kind]["frames"][group]}
        parts, result["worst"] = ranks.gather(self._worst), {}
        for name in self._worst:
            worst = heapq.nlargest(WORST_FRAMES, (tuple(item) for part in parts for item in part[name]))
            result["worst"][name] = [
                {"frame": self._store.locate(int(row)), "rmse": _finite(rmse)} for rmse, row in worst
            ]
        return result

    def _note_worst(self, rows: np.ndarray, by_frame: np.ndarray) -> None:
        for worst, sums in zip(self._worst.values(), by_frame.swapaxes(0, 1), strict=True):
            labelled = sums[:, _COUNT] > 0
            rmse = np.nan_to_num(np.sqrt(sums[labelled, _SQUARE] / sums[labelled, _COUNT]), nan=np.inf, posinf=np.inf)
            worst[:] = heapq.nlargest(WORST_FRAMES, [*worst, *zip(rmse.tolist(), rows[labelled].tolist(), strict=True)])


def _errors(sums: Sums, group: int, targets: Sequence[Target]) -> dict[str, Any]:
    errors = {}
    for target in targets:
        count, absolute, square, _ = sums[target.name][group]
        errors[f"{target.name}_mae"] = _finite(absolute / count) if count else None
        errors[f"{target.name}_rmse"] = _finite(np.sqrt(square / count)) if count else None
    return errors


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
