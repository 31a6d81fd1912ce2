"""A sample of labels and predictions, of a size that does not grow with the data."""

import math
from itertools import chain

import numpy as np

from hvdtrain.data.batches import Batch
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import TARGETS

_FRAMES = 400
_VALUES_PER_FRAME = 12


class ParitySample:
    """The points of the report's parity plots: a few labels of evenly spaced frames, each with its prediction."""

    def __init__(self, frames: FrameSet) -> None:
        spacing = max(1, math.ceil(len(frames) / _FRAMES))
        self._rows = frames.rows[::spacing]
        self._points: dict[str, list[list[float]]] = {target.name: [] for target in TARGETS}

    def add(self, errors: np.ndarray, batch: Batch) -> None:
        labels = batch.labels.cpu().numpy()
        is_usable = batch.labelled & np.isfinite(errors)
        for frame in np.flatnonzero(np.isin(batch.frames.rows, self._rows)):
            in_frame = is_usable & (batch.frame_index == frame)
            for place, points in enumerate(self._points.values()):
                usable = np.flatnonzero(in_frame & (batch.target_index == place))
                taken = usable[np.linspace(0, len(usable) - 1, min(len(usable), _VALUES_PER_FRAME), dtype=int)]
                points += np.column_stack([labels[taken], labels[taken] + errors[taken]]).round(6).tolist()

    def points(self, ranks: Ranks) -> dict[str, list[list[float]]]:
        """For each target, the pairs of label and prediction from all ranks."""
        by_rank = ranks.gather(self._points)
        return {name: sorted(chain.from_iterable(points[name] for points in by_rank)) for name in self._points}
