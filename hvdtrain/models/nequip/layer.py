"""The weights of one round of message passing."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from hvdtrain.kernels.layout import LayerLayout
from hvdtrain.kernels.reference import LayerWeights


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

    def weights(self, mixtures: dict[int, Tensor]) -> LayerWeights:
        """`mixtures` are (species, stacked), scaled for each number of inputs."""
        tables = [
            (mixtures[stack.shape[1]] @ stack.flatten(1)).unflatten(1, stack.shape[1:])
            for stack in self.self_connection.values()
        ]
        return LayerWeights(list(self.mix_in.values()), list(self.mix_out.values()), tables)
