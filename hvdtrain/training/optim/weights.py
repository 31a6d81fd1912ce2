"""A model's trainable parameters as one tensor.

With one tensor, the sum of the ranks' gradients is one operation, and so is the exchange of their new weights. A
parameter that a step does not use has a gradient of zero, on any number of ranks.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hvdtrain.runtime.errors import InputError


class FlatWeights:
    """Some trainable parameters, kept end to end in the one tensor `flat`."""

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """The parameters must be on their device already. They become views of `flat`."""
        self._parameters = parameters
        if not self._parameters:
            raise InputError("The model has no trainable parameter. Check the model section of the config.")
        self.flat = nn.Parameter(self.join(self._parameters).detach())
        for name, view in self.split(self.flat.data).items():
            self._parameters[name].data = view
        self._sizes = self.flat.new_tensor([parameter.numel() for parameter in parameters.values()])

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a tensor like `flat`, with the names and the shapes of the parameters."""
        parts = flat.split([parameter.numel() for parameter in self._parameters.values()])
        pairs = zip(self._parameters.items(), parts, strict=True)
        return {name: part.view(parameter.shape) for (name, parameter), part in pairs}

    def join(self, named: Mapping[str, Tensor]) -> Tensor:
        """The reverse of `split`, as a copy."""
        return torch.cat([named[name].reshape(-1) for name in self._parameters])

    def root_mean_squares(self) -> Tensor:
        """The root mean square of each parameter."""
        norms = torch._foreach_norm(list(self.split(self.flat.detach()).values()))
        return torch.stack(norms) / self._sizes.sqrt()

    def tensor_of_entry(self) -> Tensor:
        """For each entry of `flat`, the place of its parameter in `root_mean_squares`."""
        sizes = torch.tensor([parameter.numel() for parameter in self._parameters.values()], device="cpu")
        return torch.repeat_interleave(sizes).to(self.flat.device)

    def gradient(self, errors: Tensor, slopes: Tensor) -> Tensor:
        """The flat gradient of a loss that has these `slopes` with respect to `errors`."""
        if not errors.requires_grad:  # no parameter took part
            return torch.zeros_like(self.flat)
        parts = torch.autograd.grad(errors, list(self._parameters.values()), slopes, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])
