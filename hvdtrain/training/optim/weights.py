"""A model's trainable parameters as one tensor, and their moving average.

With one tensor, a step's reduction, clipping, update and averaging are one operation each. A parameter that
a step does not use has a gradient of zero, on any number of ranks.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.runtime.errors import InputError

_SMALLEST_SIZE = 0.01  # or a tensor of zeros could never learn


class FlatWeights:
    """Some trainable parameters, kept end to end in the one tensor `flat`."""

    def __init__(self, parameters: Iterable[tuple[str, nn.Parameter]]) -> None:
        """The parameters must be on their device already. Those that are trained become views of `flat`."""
        self._parameters = {name: parameter for name, parameter in parameters if parameter.requires_grad}
        if not self._parameters:
            raise InputError("The model has no trainable parameter. Check the model section of the config.")
        self.flat = nn.Parameter(self.join(self._parameters).detach())
        for name, view in self.split(self.flat.data).items():
            self._parameters[name].data = view

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a tensor like `flat`, with the names and the shapes of the parameters."""
        parts = flat.split([parameter.numel() for parameter in self._parameters.values()])
        pairs = zip(self._parameters.items(), parts, strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in pairs}

    def join(self, named: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `split`, as a copy."""
        return torch.cat([named[name].reshape(-1) for name in self._parameters])

    @contextmanager
    def relative_change(self) -> Iterator[None]:
        """A context whose change to each parameter is multiplied by that parameter's root mean square."""
        flat = self.flat.detach()
        before = flat.clone()
        yield
        flat.sub_(before)
        for change, old in zip(self.split(flat).values(), self.split(before).values(), strict=True):
            change.mul_((torch.linalg.vector_norm(old) / old.numel() ** 0.5).clamp(min=_SMALLEST_SIZE))
        flat.add_(before)

    def gradient(self, errors: Tensor, slopes: Tensor) -> Tensor:
        """The flat gradient of a loss that has these `slopes` with respect to `errors`."""
        if not errors.requires_grad:  # no parameter took part
            return torch.zeros_like(self.flat)
        parts = torch.autograd.grad(errors, list(self._parameters.values()), slopes, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])


class MovingAverage:
    """The exponential moving average of some weights."""

    def __init__(self, weights: FlatWeights, decay: float) -> None:
        self._weights, self._decay = weights, decay
        self._average = weights.flat.detach().clone()
        self._updates = 0

    def update(self) -> None:
        self._updates += 1
        # A short memory at first, so that the random starting weights fade quickly.
        decay = min(self._decay, (1 + self._updates) / (10 + self._updates))
        self._average.lerp_(self._weights.flat.detach(), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A context inside which the weights are their average."""
        current = self._weights.flat.detach().clone()
        self._weights.flat.detach().copy_(self._average)
        try:
            yield
        finally:
            self._weights.flat.detach().copy_(current)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._weights.split(self._average), "updates": self._updates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average.copy_(self._weights.join(state["average"]))
        self._updates = state["updates"]
