"""A sample of labels and predictions, of a size that does not grow with the data."""

import numpy as np

from hvdtrain.data.batches import Batch
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import TARGETS

_FRAMES = 400
_VALUES_PER_FRAME = 12


class ParitySample:
    def __init__(self, frames: FrameSet) -> None:
        self._rows = frames.rows[:: -(-len(frames) // _FRAMES) or 1]
        self._points: dict[str, list[list[float]]] = {target.name: [] for target in TARGETS}

    def add(self, errors: np.ndarray, batch: Batch) -> None:
        labels = batch.labels.cpu().numpy()
        for frame in np.flatnonzero(np.isin(batch.frames.rows, self._rows)):
            usable = (batch.frame_index == frame) & batch.labelled & np.isfinite(errors)
            for place, points in enumerate(self._points.values()):
                chosen = np.flatnonzero(usable & (batch.target_index == place))
                chosen = chosen[np.linspace(0, len(chosen) - 1, min(len(chosen), _VALUES_PER_FRAME), dtype=int)]
                points += np.column_stack([labels[chosen], labels[chosen] + errors[chosen]]).round(6).tolist()

    def points(self, ranks: Ranks) -> dict[str, list[list[float]]]:
        """By target, pairs of label and prediction from all ranks."""
        parts = ranks.gather(self._points)
        return {name: sorted(point for part in parts for point in part[name]) for name in self._points}
