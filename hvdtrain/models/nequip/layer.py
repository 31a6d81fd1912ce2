"""One round of message passing."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.graph import Graph
from hvdtrain.kernels.layout import Degrees, LayerLayout
from hvdtrain.kernels.reference import ReferenceKernels


class EdgeFeatures(NamedTuple):
    """What every layer needs, worked out once for a graph."""

    graph: Graph
    basis: Tensor  # (pairs, radial basis)
    harmonics: Tensor  # (pairs, (l_max + 1)²)
    embeddings: Tensor  # (species present, channels), with the self-connection's normalisation
    coefficients: Mapping[Degrees, Tensor]


def uniform_parameter(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype).uniform_(-math.sqrt(3), math.sqrt(3)))


class Layer(nn.Module):
    """Weights are stored with unit variance and scaled on use, so one learning rate suits them all.

    Matrices are (inputs, outputs). The self-connection is (embedding, inputs, outputs).
    """

    def __init__(
        self,
        layout: LayerLayout,
        channels: int,
        radial_sizes: Sequence[int],
        average_neighbours: float,
        self_connection: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.layout = layout
        sizes = [*radial_sizes, len(layout.paths) * channels]
        self.radial = nn.ParameterList(uniform_parameter(*shape, dtype=dtype) for shape in pairwise(sizes))
        # SiLU roughly halves the variance of what enters each matrix after the first.
        self._radial_scales = [math.sqrt((2 if n else 1) / size) for n, size in enumerate(radial_sizes)]
        # Messages are linear in the radial weights, which can therefore carry the scale of `mix_in` too.
        self._radial_scales[-1] /= math.sqrt(channels * average_neighbours)

        self.mix_in = nn.ParameterDict()
        self.mix_out = nn.ParameterDict()
        self.self_connection = nn.ParameterDict()
        for source in layout.sources:
            self.mix_in[str(source)] = torch.randn(channels, channels, dtype=dtype)
        for target in layout.targets:
            inputs = len(layout.paths_to(target)) * channels
            outputs = layout.blocks_before_gate(target) * channels
            self.mix_out[str(target)] = torch.randn(inputs, outputs, dtype=dtype)
            if self_connection and target in layout.connected:
                self.self_connection[str(target)] = torch.randn(channels, channels, outputs, dtype=dtype)

    def forward(self, features: Sequence[Tensor], edges: EdgeFeatures, kernels: ReferenceKernels) -> Sequence[Tensor]:
        weights = edges.basis
        for n, (matrix, scale) in enumerate(zip(self.radial, self._radial_scales, strict=True)):
            weights = kernels.product(kernels.silu(weights) if n else weights, matrix * scale)
        sent = [kernels.product(block, matrix) for block, matrix in zip(features, self.mix_in.values(), strict=True)]
        messages = kernels.convolve(
            self.layout, edges.coefficients, edges.graph.pair_index, edges.harmonics, weights, sent
        )
        kept = self._connect_to_self(features, edges, kernels)
        updated = []
        for block, (name, matrix) in zip(messages, self.mix_out.items(), strict=True):
            mixed = kernels.product(block, matrix * len(matrix) ** -0.5)
            updated.append(mixed + kept[name] if name in kept else mixed)
        return kernels.gate(self.layout, updated)

    def _connect_to_self(
        self, features: Sequence[Tensor], edges: EdgeFeatures, kernels: ReferenceKernels
    ) -> dict[str, Tensor]:
        if not self.self_connection:
            return {}
        by_name = dict(zip(self.mix_in, features, strict=True))
        # The embedding depends on the species alone, so it goes into the weights and not into each atom.
        tables = [
            (edges.embeddings @ tensor.flatten(1)).unflatten(1, tensor.shape[1:])
            for tensor in self.self_connection.values()
        ]
        blocks = [by_name[name] for name in self.self_connection]
        mixed = kernels.mix_by_species(self.layout, edges.graph.present_index, blocks, tables)
        return dict(zip(self.self_connection, mixed, strict=True))
