"""A network's layers in plain torch. They run on any device and define what the fused kernels compute."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from hvdtrain.kernels.blocks.base import ReferenceInputs, Tensors
from hvdtrain.kernels.harmonics import spherical_harmonics
from hvdtrain.kernels.inputs import Neighbours, Weights
from hvdtrain.kernels.irreps import SCALAR, Degrees
from hvdtrain.kernels.layout import LayerLayout, Layout
from hvdtrain.kernels.spline import spline_basis


def propagate(
    layout: Layout,
    coefficients: Mapping[Degrees, Tensor],
    embedded: Tensor,
    neighbours: Neighbours,
    weights: Iterable[Weights],
) -> Tensor:
    """Return the scalars of each layer that is read, side by side, from the `embedded` atoms (atoms, channels).

    Here the weights `table` and `density` have one row for each pair, as `read_table` and `read_by_pair` give them.
    """
    x, y, z = (neighbours.vectors / neighbours.vectors.norm(dim=1, keepdim=True)).unbind(1)
    harmonics = torch.stack(spherical_harmonics(x, y, z, layout.l_max), dim=1)
    features = {SCALAR: embedded[:, None]}
    read = []
    for layer, layer_weights in zip(layout.layers, weights, strict=True):
        inputs = ReferenceInputs(layer_weights, neighbours, harmonics, coefficients)
        features, scalars = _run_layer(layer, features, inputs)
        if layer.is_read:
            read.append(scalars)
    return torch.cat(read, dim=2)[:, 0]


def _run_layer(layer: LayerLayout, features: Tensors, inputs: ReferenceInputs) -> tuple[Tensors, Tensor]:
    """Return a layer's output, and the scalars that it offers to the readout."""
    computed = {layer.input.name: features}
    for block in layer.blocks:
        result = computed.setdefault(block.result.name, {})
        for irrep, values in block.reference(computed[block.source.name], inputs).items():
            result[irrep] = result[irrep] + values if irrep in result else values
    return computed[layer.output.name], computed[layer.blocks[-1].result.name][SCALAR]


def read_table(layout: Layout, table: Tensor, lengths: Tensor) -> Tensor:
    """Return each pair's radial weights, from a table as `Layout` describes it."""
    if not layout.knots:
        return read_by_pair(table, lengths)
    position = (lengths * layout.knots).clamp(max=layout.knots)
    knot = position.detach().nan_to_num().long()
    factors = torch.stack(spline_basis(position - knot), dim=1)
    rows = knot[:, None] + torch.arange(4, device=knot.device)
    return factors.new_zeros(len(knot), len(table)).scatter(1, rows, factors) @ table


def read_by_pair(table: Tensor, lengths: Tensor) -> Tensor:
    """Return each pair's values, from a table of every pair's values and then every pair's slopes.

    Autograd finds those slopes as the result's derivatives with respect to the lengths.
    """
    values, slopes = table.chunk(2) if len(table) else (table, table)
    return (values + (lengths - lengths.detach())[:, None] * slopes) * (lengths < 1)[:, None]
