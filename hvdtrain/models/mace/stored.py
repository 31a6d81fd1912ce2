"""A MACE that hvdtrain trained as mace-torch's module, up to format 2.

It runs on our kernels, but keeps that module's parameters, because an optimizer's state belongs to them.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.models.abilities import Axis
from hvdtrain.models.mace import mace_torch
from hvdtrain.models.mace.network import Mace, add_tensor

_MODULE = "network.mace."


class StoredMace(Mace):
    """A MACE whose parameters are those of mace-torch's module, and are converted in every call."""

    def __init__(self, *arguments: Any, stored_shapes: Mapping[str, list[int]], **settings: Any) -> None:
        self._stored_shapes = stored_shapes
        self._neighbours_each = [settings["average_neighbours"]] * settings["layers"]
        super().__init__(*arguments, **settings)

    def tensors(self) -> Mapping[str, Tensor]:
        theirs = dict(self.get_submodule("mace").named_parameters())
        constants = dict(self.get_submodule("known").named_buffers())
        return mace_torch.our_tensors(self, theirs, constants, self._neighbours_each)

    def axes(self, axis: Axis) -> dict[str, int]:
        return {}

    def _add_parameters(self, dtype: torch.dtype) -> None:
        for name, shape in self._stored_shapes.items():
            if name.startswith("mace."):
                add_tensor(self, name, nn.Parameter(torch.zeros(shape, dtype=dtype)))
            else:
                add_tensor(self, name, torch.zeros(shape, dtype=torch.float64))


def stored_weights(recipe: Mapping[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the module's parameters, with what `StoredMace` needs in place of its buffers."""
    with torch.random.fork_rng(devices=[]):
        network = Mace(recipe["elements"], recipe["cutoff"], dtype=torch.float32, **recipe["settings"])
    module = {name.removeprefix(_MODULE): tensor for name, tensor in weights.items() if name.startswith(_MODULE)}
    kept = {name: tensor for name, tensor in weights.items() if not name.startswith(_MODULE)}
    for name, tensor in module.items():
        is_fixed = module.get(name.replace(".weights.", ".weights_") + "_zeroed", False)
        if re.search(r"\.(weight|weights_max|weights\.\d)$", name) and tensor.numel() and not is_fixed:
            kept[_MODULE + name] = tensor
    kept |= {f"network.known.{name}": tensor for name, tensor in mace_torch.constants(network, module).items()}
    return kept | network.coefficients.state_dict(prefix="network.coefficients.")


def stored_shapes(weights: Mapping[str, Tensor]) -> dict[str, list[int]]:
    """Return the shapes of the tensors that `StoredMace` must make to hold these weights."""
    names = (name for name in weights if name.startswith((_MODULE, "network.known.")))
    return {name.removeprefix("network."): list(weights[name].shape) for name in sorted(names)}
