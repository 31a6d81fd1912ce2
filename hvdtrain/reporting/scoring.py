"""The errors of a saved model on some frames: overall, by group, and the worst frames."""

import heapq
from typing import Any

import numpy as np

from hvdtrain.data.batches import Batch
from hvdtrain.data.frames import QUANTITIES
from hvdtrain.data.store import Store
from hvdtrain.ranks import RankHooks

WORST_FRAMES = 10

_COUNT, _ABSOLUTE, _SQUARE = range(3)


class Scores:
    def __init__(self, store: Store, elements: list[str]) -> None:
        self._store = store
        self._names = {
            "files": [str(path) for path in store.paths],
            "config_types": store.config_types,
            "elements": elements,
        }
        # By group and quantity: the count, the absolute errors' sum and the squared errors' sum.
        self._sums = {kind: np.zeros((len(names), len(QUANTITIES), 3)) for kind, names in self._names.items()}
        self._frames = {kind: np.zeros(len(names), dtype=int) for kind, names in self._names.items()}
        self._worst: dict[str, list[tuple[float, int]]] = {quantity: [] for quantity in QUANTITIES}

    def add(self, errors: np.ndarray, batch: Batch) -> None:
        frames, owners = batch.frames, batch.owners()
        counted = ~frames.column("isolated")
        keep = batch.labelled & counted[owners]
        terms = np.where(keep[:, None], np.column_stack([np.ones(len(errors)), np.abs(errors), errors**2]), 0)
        by_frame = np.zeros((len(frames), len(QUANTITIES), 3))
        np.add.at(by_frame, (owners, batch.quantities), terms)
        for kind, groups in (
            ("files", self._store.file_of(frames.rows)),
            ("config_types", frames.column("config_type")),
        ):
            np.add.at(self._sums[kind], groups, by_frame)
            np.add.at(self._frames[kind], groups, counted)
        np.add.at(self._sums["elements"][:, 1], batch.species.repeat(3), terms[batch.quantities == 1])
        present = np.zeros((len(frames), len(self._names["elements"])), dtype=bool)
        present[owners[batch.quantities == 1][::3], batch.species] = True
        self._frames["elements"] += present[counted].sum(axis=0)

        for place, worst in enumerate(self._worst.values()):
            labelled = by_frame[:, place, _COUNT] > 0
            sums = by_frame[labelled, place]
            rmse = np.nan_to_num(np.sqrt(sums[:, _SQUARE] / sums[:, _COUNT]), nan=np.inf, posinf=np.inf)
            worst[:] = heapq.nlargest(
                WORST_FRAMES, [*worst, *zip(rmse.tolist(), frames.rows[labelled].tolist(), strict=True)]
            )

    def summary(self, ranks: RankHooks) -> dict[str, Any]:
        """Over all ranks' frames."""
        result: dict[str, Any] = {}
        for kind, names in self._names.items():
            sums, frames = (np.sum(ranks.gather(own[kind].tolist()), axis=0) for own in (self._sums, self._frames))
            if kind == "files":
                result |= _errors(frames.sum(), sums.sum(axis=0))
            result[kind] = {name: _errors(n, total) for name, n, total in zip(names, frames, sums, strict=True) if n}
        parts = ranks.gather(self._worst)
        result["worst"] = {
            quantity: [
                {"frame": self._store.locate(int(row)), "rmse": _finite(rmse)}
                for rmse, row in heapq.nlargest(
                    WORST_FRAMES, (tuple(item) for part in parts for item in part[quantity])
                )
            ]
            for quantity in QUANTITIES
        }
        return result


def _errors(frames: int, sums: np.ndarray) -> dict[str, Any]:
    record: dict[str, Any] = {"frames": int(frames)}
    for quantity, (count, absolute, square) in zip(QUANTITIES, sums, strict=True):
        record[f"{quantity}_mae"] = _finite(absolute / count) if count else None
        record[f"{quantity}_rmse"] = _finite(np.sqrt(square / count)) if count else None
    return record


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
