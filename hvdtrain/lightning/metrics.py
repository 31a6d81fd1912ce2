"""The torchmetrics of a module. One that is updated with a rank's share alone is merged whenever it is computed."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from hvdtrain.distributed.horovod_ranks import HorovodRanks


class Metrics:
    """Follows which of a module's metrics a step updates, and can undo that step."""

    def __init__(self, module: nn.Module, ranks: HorovodRanks) -> None:
        self._ranks = ranks
        self._metrics = {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
        self._updates_before: dict[str, int] = {}
        self._own_settings: dict[str, tuple[Any, Any]] = {}

    def before_step(self) -> None:
        self._updates_before = {name: metric.update_count for name, metric in self._metrics.items()}

    def summaries(self) -> dict[str, list[float]]:
        """A few numbers for the state of each metric that the step has updated, by which ranks can compare theirs."""
        summaries = {}
        for name, metric in self._metrics.items():
            if metric.update_count != self._updates_before[name]:
                latest = [_latest(state) for state in metric.metric_state.values()]
                summaries[name] = [float(part.sum()) for part in latest]
        return summaries

    def saved(self) -> "SavedAttributes":
        return SavedAttributes(self._metrics.values())

    def after_step(
        self, by_rank: Sequence[dict[str, list[float]]], is_gathered: bool, before_stand_in: "SavedAttributes | None"
    ) -> None:
        """Have those metrics merged that saw only a share, and take a stand-in out of them."""
        for name in {name for summaries in by_rank for name in summaries}:
            metric = self._metrics[name]
            saw_whole_batch = is_gathered and _agree([summaries.get(name) for summaries in by_rank])
            if saw_whole_batch and name not in self._own_settings:
                continue
            if before_stand_in is not None:
                before_stand_in.restore(only=metric)
            self._own_settings.setdefault(name, (metric.dist_sync_fn, metric.distributed_available_fn))
            metric.dist_sync_fn = self._state_by_rank  # each time, since undoing a trial undoes this too
            metric.distributed_available_fn = lambda: True

    def release(self) -> None:
        """Give the metrics their own settings back, so that the module can be pickled, or used by one rank alone."""
        for name, settings in self._own_settings.items():
            self._metrics[name].dist_sync_fn, self._metrics[name].distributed_available_fn = settings
        self._own_settings.clear()

    def _state_by_rank(self, state: Tensor, group: Any = None) -> list[Tensor]:
        return self._ranks.gather_state(state)


def _latest(state: Tensor | list[Tensor]) -> Tensor:
    if isinstance(state, Tensor):
        return state
    return state[-1] if state else torch.zeros(())


def _agree(summaries: Sequence[list[float] | None]) -> bool:
    """A GPU adds in a changing order, so states from the same values can differ a little."""
    if None in summaries:
        return False
    table = np.array(summaries)
    return np.allclose(table, table[0], rtol=1e-5, atol=0, equal_nan=True)


class SavedAttributes:
    """The plain attributes of some modules. The modules get copies to work on, which `restore` discards."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [(vars(module), dict(vars(module))) for module in modules]
        for attributes, originals in self._saved:
            for name, value in originals.items():
                if isinstance(value, Tensor):
                    attributes[name] = value.detach().clone()
                elif isinstance(value, list):
                    attributes[name] = copy.copy(value)

    def restore(self, only: nn.Module | None = None) -> None:
        for attributes, originals in self._saved:
            if only is None or attributes is vars(only):
                attributes.clear()
                attributes.update(originals)
