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

# The sums of one grouping, such as that by element: `frames` (groups,), and for each target (groups, 4).
Sums = dict[str, np.ndarray]


class Metrics:
    """The errors of the frames that are added, in all, by element and by head.

    Given the frames' `store`, it also groups them by file and by config_type, and keeps the worst.
    """

    def __init__(self, recipe: Recipe, loss: Loss | None = None, store: Store | None = None) -> None:
        self._loss = loss
        self._store = store
        self._groups = {"all": [""], "elements": recipe.elements}  # for each grouping, the names of its groups
        if len(recipe.heads) > 1:
            self._groups["heads"] = recipe.heads
        if store is not None:
            self._groups["files"] = [str(path) for path in store.paths]
            self._groups["config_types"] = store.config_types
        self._sums = {grouping: np.zeros((len(names), len(TARGETS), 4)) for grouping, names in self._groups.items()}
        self._frames = {grouping: np.zeros(len(names)) for grouping, names in self._groups.items()}
        self._worst: dict[str, list[tuple[float, int]]] = {target.name: [] for target in TARGETS}
        self._resumed: Mapping[str, Sums] = {}

    def add(self, errors: np.ndarray, batch: Batch) -> None:
        """Add a batch's errors, which are in the order of its labels. Isolated atoms do not count."""
        frames = batch.frames
        frame_counts = ~frames.column("isolated")
        label_counts = batch.labelled & frame_counts[batch.frame_index]
        errors = np.where(np.abs(errors) < _LARGEST_ERROR, errors, np.nan)[label_counts]
        penalties = self._loss.penalties(torch.from_numpy(errors)).numpy() if self._loss else 0
        summands = [None, np.abs(errors), np.square(errors), penalties * batch.weights[label_counts]]

        def sums_by(group_of_label: np.ndarray, groups: int) -> np.ndarray:
            bins = group_of_label[label_counts] * len(TARGETS) + batch.target_index[label_counts]
            columns = [np.bincount(bins, summand, groups * len(TARGETS)) for summand in summands]
            return np.stack(columns, axis=1).reshape(groups, len(TARGETS), 4)

        # A label of a whole frame has the species -1, which gets a spare group.
        elements = len(self._groups["elements"])
        self._sums["elements"] += sums_by(batch.species_index + 1, elements + 1)[1:]
        has_element = np.zeros((len(frames), elements + 1), dtype=bool)
        has_element[batch.frame_index, batch.species_index] = True
        self._frames["elements"] += has_element[frame_counts, :elements].sum(axis=0)

        by_frame = sums_by(batch.frame_index, len(frames))
        group_of_frame = {"all": np.zeros(len(frames), dtype=int)}
        if "heads" in self._groups:
            group_of_frame["heads"] = frames.head_index(self._groups["heads"])
        if self._store is not None:
            group_of_frame["files"] = self._store.file_of(frames.rows)
            group_of_frame["config_types"] = frames.column("config_type")
            self._note_worst(frames.rows, by_frame)
        for grouping, groups in group_of_frame.items():
            np.add.at(self._sums[grouping], groups, by_frame)
            np.add.at(self._frames[grouping], groups, frame_counts)

    def merged(self, ranks: Ranks) -> dict[str, Sums]:
        """Each grouping's sums over all ranks' frames so far. This is what a checkpoint keeps."""
        local: dict[str, Any] = {
            name: [self._frames[name].tolist(), self._sums[name].tolist()] for name in self._groups
        }
        by_rank = ranks.gather(local, time_limit=self._loss is not None)
        merged = {}
        for grouping in self._groups:
            frames = np.sum([of_rank[grouping][0] for of_rank in by_rank], axis=0)
            sums = np.sum([of_rank[grouping][1] for of_rank in by_rank], axis=0)
            merged[grouping] = {"frames": frames} | {target.name: sums[:, n] for n, target in enumerate(TARGETS)}
            for name, earlier in self._resumed.get(grouping, {}).items():
                merged[grouping][name] += earlier
        return merged

    def resume(self, merged: Mapping[str, Sums]) -> None:
        """Count the sums from a checkpoint too, once and not for each rank."""
        self._resumed = merged

    def record(self, ranks: Ranks) -> dict[str, Any]:
        """The errors as metrics.jsonl has them. None stands for no label, or for a diverged model."""
        merged = self.merged(ranks)
        record = self._errors_and_loss(merged["all"], 0)
        record["elements"] = {}
        per_atom = [target for target in TARGETS if target.per_atom]
        for group, symbol in enumerate(self._groups["elements"]):
            if any(merged["elements"][target.name][group, _COUNT] for target in per_atom):
                record["elements"][symbol] = _errors(merged["elements"], group, per_atom)
        if "heads" in merged:
            heads = self._groups_with_frames(merged, "heads")
            record["heads"] = {name: self._errors_and_loss(merged["heads"], group) for group, name in heads}
        return record

    def breakdown(self, ranks: Ranks) -> dict[str, Any]:
        """The errors of every group and the worst frames, as `hvdtrain evaluate` and the report show them."""
        merged = self.merged(ranks)

        def errors(grouping: str, group: int) -> dict[str, Any]:
            return {"frames": int(merged[grouping]["frames"][group])} | _errors(merged[grouping], group, TARGETS)

        result = errors("all", 0)
        for grouping in ("heads", "files", "config_types", "elements"):
            if grouping in merged:
                groups = self._groups_with_frames(merged, grouping)
                result[grouping] = {name: errors(grouping, group) for group, name in groups}
        return result | {"worst": self._worst_of_all(ranks)}

    def _groups_with_frames(self, merged: Mapping[str, Sums], grouping: str) -> list[tuple[int, str]]:
        frames = merged[grouping]["frames"]
        return [(group, name) for group, name in enumerate(self._groups[grouping]) if frames[group]]

    def _errors_and_loss(self, sums: Sums, group: int) -> dict[str, Any]:
        assert self._loss is not None
        terms = []
        for target in TARGETS:
            count, _, _, penalty = sums[target.name][group]
            if count:
                terms.append(self._loss.weights[target.name] / count * penalty)
        loss = _if_finite(sum(terms)) if terms else None
        return {"frames": int(sums["frames"][group]), "loss": loss} | _errors(sums, group, TARGETS)

    def _note_worst(self, rows: np.ndarray, by_frame: np.ndarray) -> None:
        for place, target in enumerate(TARGETS):
            is_labelled = by_frame[:, place, _COUNT] > 0
            sums = by_frame[is_labelled, place]
            rmse = np.nan_to_num(np.sqrt(sums[:, _SQUARE] / sums[:, _COUNT]), nan=np.inf, posinf=np.inf)
            candidates = zip(rmse.tolist(), rows[is_labelled].tolist(), strict=True)
            self._worst[target.name] = heapq.nlargest(WORST_FRAMES, [*self._worst[target.name], *candidates])

    def _worst_of_all(self, ranks: Ranks) -> dict[str, list[dict[str, Any]]]:
        """For each target, the frames with the largest RMSE on any rank."""
        assert self._store is not None
        by_rank = ranks.gather(self._worst)
        worst = {}
        for name in self._worst:
            candidates = [(rmse, row) for of_rank in by_rank for rmse, row in of_rank[name]]
            largest = heapq.nlargest(WORST_FRAMES, candidates)
            worst[name] = [{"frame": self._store.locate(row), "rmse": _if_finite(rmse)} for rmse, row in largest]
        return worst


def _errors(sums: Sums, group: int, targets: Sequence[Target]) -> dict[str, Any]:
    """One group's MAE and RMSE of each target."""
    errors = {}
    for target in targets:
        count, absolute, square, _ = sums[target.name][group]
        errors[f"{target.name}_mae"] = _if_finite(absolute / count) if count else None
        errors[f"{target.name}_rmse"] = _if_finite(np.sqrt(square / count)) if count else None
    return errors


def _if_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
