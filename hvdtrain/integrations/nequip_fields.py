"""Gathering nequip's dictionaries of predictions and labels, which all its versions lay out alike."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from hvdtrain.distributed.mixin.horovod_mixin import HorovodMixin

Fields = Mapping[str, Tensor]

# The first two are large, and are no predictions. The last has no row for each frame.
_NOT_GATHERED = {"node_features", "node_attrs", "ptr"}


def gather_fields(ranks: HorovodMixin, names: Collection[str], *dictionaries: Fields) -> Any:
    """Return the whole batch's version of each dictionary. It keeps the `names`, which are those of atoms or frames."""
    kept = set(names) - _NOT_GATHERED
    chosen = tuple({name: values for name, values in fields.items() if name in kept} for fields in dictionaries)
    return ranks.gather_batch(chosen, frame_indices=["batch"])


class OnWholeBatch:
    """The loss or the metrics of nequip 0.6, which are given the whole batch when they are called."""

    def __init__(self, function: Any, ranks: HorovodMixin, names: Collection[str]) -> None:
        self._function = function
        self._ranks = ranks
        self._names = names

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __call__(self, pred: Fields, ref: Fields) -> Any:
        return self._function(*gather_fields(self._ranks, self._names, pred, ref))
