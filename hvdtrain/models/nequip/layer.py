"""The weights of one round of message passing."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from hvdtrain.kernels.layout import LayerLayout

_LARGEST_JOINED = 50_000  # weights; copying a larger stack costs more than the launches that it saves


def uniform_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype).uniform_(-math.sqrt(3), math.sqrt(3)))


class Layer(nn.Module):
    """Weights are stored with unit variance and scaled on use, so one learning rate suits them all.

    Matrices are (inputs, outputs). A self-connection is a stack of them, which each element mixes in its own way.
    """

    def __init__(self, layout: LayerLayout, radial_sizes: Sequence[int], stacked: int, dtype: torch.dtype) -> None:
        super().__init__()
        sizes = [*radial_sizes, layout.radial_width]
        self.radial = nn.ParameterList(uniform_parameter(*shape, dtype=dtype) for shape in pairwise(sizes))
        self.mix_in = nn.ParameterDict()
        self.mix_out = nn.ParameterDict()
        self.self_connection = nn.ParameterDict()
        for source in layout.sources:
            self.mix_in[str(source)] = torch.randn(layout.width(source), layout.width(source), dtype=dtype)
        for target, outputs in layout.widths_before_gate.items():
            self.mix_out[str(target)] = torch.randn(layout.message_widths[target], outputs, dtype=dtype)
            if target in layout.connected:
                self.self_connection[str(target)] = torch.randn(stacked, layout.width(target), outputs, dtype=dtype)


def layer_weights(layers: Sequence[Layer], mixtures: Tensor, scale: float) -> list[dict[str, Tensor]]:
    """`mixtures` are (species, stacked). Self-connections of the same shape are mixed in one product."""
    stacks = [list(layer.self_connection.values()) for layer in layers]
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for stack in chain(*stacks):
        by_shape.setdefault(stack.shape, []).append(stack)
    scaled = {inputs: mixtures * (scale * inputs**-0.5) for inputs in {shape[1] for shape in by_shape}}
    tables = {shape: iter(_mixed(scaled[shape[1]], group)) for shape, group in by_shape.items()}
    return [
        {f"mix_in.{irrep}": matrix for irrep, matrix in layer.mix_in.items()}
        | {f"mix_out.{irrep}": matrix for irrep, matrix in layer.mix_out.items()}
        | {f"self_connection.{irrep}": next(tables[stack.shape]) for irrep, stack in layer.self_connection.items()}
        for layer in layers
    ]


def _mixed(mixtures: Tensor, stacks: list[Tensor]) -> Sequence[Tensor]:
    shape = stacks[0].shape[1:]
    if len(stacks) == 1 or stacks[0].numel() > _LARGEST_JOINED:
        return [(mixtures @ stack.flatten(1)).unflatten(1, shape) for stack in stacks]
    return mixtures.expand(len(stacks), -1, -1).bmm(torch.stack(stacks).flatten(2)).unflatten(2, shape).unbind()
