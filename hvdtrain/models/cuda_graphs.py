"""Replacing the many launches of a call by one launch of a CUDA graph, once both have given the same results."""

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.padding import Size, Sizes
from hvdtrain.models.cuda_recorder import Recorder, Results, require_same_results
from hvdtrain.models.potential import Potential

log = logging.getLogger(__name__)

_NO_MEMORY = "they leave too little memory"


class Inputs(Protocol):
    """The arguments of a recorded function, which can apply a change to each of their tensors."""

    def map(self, change: Callable[[Tensor], Tensor]) -> Self: ...


T = TypeVar("T", bound=Inputs)


@dataclass
class _Recording:
    """One CUDA graph, with the buffers that it reads and those that it fills."""

    inputs: list[Tensor]
    launch: Callable[[], None]
    results: Results
    trusted: bool = False

    def run(self, inputs: list[Tensor]) -> Results:
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        self.launch()
        return {name: tensor.clone() for name, tensor in self.results.items()}


class CudaGraphs:
    """The CUDA graphs of one potential, and the decisions to record, check, use or give up on them.

    A size is recorded in its second call and checked in its third, on other inputs than the recording saw. The sizes
    are bounded, and so the recordings are: one for each with and without stress, in each stage of the loss.
    """

    def __init__(self, potential: Potential) -> None:
        self._potential = potential
        self._sizes = Sizes(len(potential.elements))
        self._recorder: Recorder | None = None
        self._recordings: dict[Hashable, _Recording] = {}
        self._seen: set[Hashable] = set()
        self._given_up = False
        self.count = 0
        """The number of calls that a CUDA graph has served."""

    def size_for(self, graph: Graph) -> Size | None:
        """Return the size to pad a graph to, or None if no CUDA graph will serve it. Any thread may ask."""
        if self._given_up or not Recorder.works_on(self._potential.scale.device):
            return None
        if not self._potential.abilities.is_fused:
            return None
        return self._sizes.choose(Size.of(graph))

    def call(self, function: Callable[[T], Results], inputs: T, key: Hashable | None) -> Results:
        """Return the results of `function` for `inputs`, which are moved to the model's device.

        Calls with the same `key` may differ only in the values of tensors. A call whose key is None is never recorded.
        """
        if key is None or self._given_up:
            return self._plain(function, inputs)
        if key in self._recordings and self._recordings[key].trusted:
            with suppress(torch.OutOfMemoryError):  # copying the results needs some
                results = self._recordings[key].run(_tensors(inputs))
                self.count += 1
                return results
            self._give_up(_NO_MEMORY)
        expected = self._plain(function, inputs)
        try:
            if key in self._recordings:
                self._check(self._recordings[key], inputs, expected)
            elif key in self._seen and not self._given_up:
                self._record(function, inputs, key)
        except Exception as failure:  # torch, CUDA and Triton each have their own kinds
            self._give_up(" ".join(str(failure).split())[:300])
        self._seen.add(key)
        return expected

    def _plain(self, function: Callable[[T], Results], inputs: T) -> Results:
        """Call the function directly. If memory runs out, free the recordings and try again."""
        device = self._potential.scale.device
        try:
            return function(inputs.map(lambda tensor: tensor.to(device, non_blocking=True)))
        except torch.OutOfMemoryError:
            if not self._recordings:
                raise
        self._give_up(_NO_MEMORY)
        return self._plain(function, inputs)

    def _record(self, function: Callable[[T], Results], inputs: T, key: Hashable) -> None:
        device = self._potential.scale.device
        self._recorder = self._recorder or Recorder(device)
        buffers = inputs.map(lambda tensor: tensor.to(device, copy=True))
        launch, results = self._recorder.record(lambda: function(buffers))
        self._recordings[key] = _Recording(_tensors(buffers), launch, results)

    def _check(self, recording: _Recording, inputs: Inputs, expected: Results) -> None:
        """Trust the recording if it gives the `expected` results, and raise an error if it does not."""
        if not all(values.isfinite().all() for values in expected.values()):
            return  # that proves nothing either way, so the next call is compared
        require_same_results(recording.run(_tensors(inputs)), expected, next(self._potential.parameters()).dtype)
        if not any(other.trusted for other in self._recordings.values()):
            log.info("CUDA graphs match the plain call, and are used.")
        recording.trusted = True

    def _give_up(self, reason: str) -> None:
        log.warning("Using plain launches, which are slower, instead of CUDA graphs: %s.", reason.rstrip("."))
        self._given_up = True
        self._recorder = None
        self._recordings.clear()


def _tensors(inputs: Inputs) -> list[Tensor]:
    """Return all tensors of the inputs, in the order in which `map` visits them."""
    tensors = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    inputs.map(note)
    return tensors
