"""Replacing the many launches of an update by one launch of a CUDA graph, once both have given the same results."""

import logging
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from hvdtrain.models.cuda_recorder import Recorder, Results, require_same_results

log = logging.getLogger(__name__)


class RecordedWork:
    """Work that changes some tensors in place. On a GPU, each kind of it is recorded the first time that it is run."""

    def __init__(self, device: torch.device, changed_tensors: Callable[[], list[Tensor]]) -> None:
        self._device = device
        self._changed_tensors = changed_tensors
        self._recorder: Recorder | None = None
        self._launches: dict[Hashable, Callable[[], None]] = {}

    def run(self, work: Callable[[], None], key: Hashable) -> None:
        """Do the work. Calls with the same `key` may differ only in the values of tensors."""
        if key in self._launches:
            self._launches[key]()
        elif Recorder.works_on(self._device):
            self._launches[key] = self._run_and_record(work)
        else:
            work()

    def _run_and_record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Do the work once, and return the quickest way to repeat it."""
        tensors = {f"tensor {number}": tensor for number, tensor in enumerate(self._changed_tensors())}
        before = _copies(tensors)
        work()
        expected = _copies(tensors)

        def work_without_results() -> Results:
            work()
            return {}

        try:
            self._recorder = self._recorder or Recorder(self._device)
            launch, _ = self._recorder.record(work_without_results)
            _overwrite(tensors, before)
            launch()
            require_same_results(tensors, expected, next(iter(tensors.values())).dtype)
        except Exception as failure:  # torch and CUDA each have their own kinds
            reason = " ".join(str(failure).split())[:300].rstrip(".")
            log.warning("The update uses plain launches, which are slower, instead of a CUDA graph: %s.", reason)
            launch = work
        _overwrite(tensors, expected)
        return launch


def _copies(tensors: Results) -> Results:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _overwrite(tensors: Results, values: Results) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(values[name])
