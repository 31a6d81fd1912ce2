"""The network's layers in plain torch. They run on any device and define what the fused kernels compute."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from hvdtrain.kernels.harmonics import spherical_harmonics
from hvdtrain.kernels.layout import Degrees, Irrep, LayerLayout, Layout

# These keep unit variance through the gate. They are part of the model format, and have the digits of
# e3nn's sampled estimates so that weights carry over from models built on it.
SILU_GAIN = 1.6791767923989418
TANH_GAIN = 1.5937334472592695


class Neighbours(NamedTuple):
    vectors: Tensor  # (pairs, 3), from the first atom to the second, in units of the cutoff
    pair_index: Tensor  # (2, pairs)
    species: Tensor  # (atoms,), each atom's matrix in a self-connection


Weights = Mapping[str, Tensor]
"""Of one layer, by the names in `LayerLayout.weight_shapes`, with its radial `table`."""


def envelope(x: Any) -> Any:
    """Falls from 1 at x = 0 to 0 at x = 1, where its first two derivatives vanish too."""
    cube = x * x * x
    return 1 - cube * cube * (28 - x * (48 - 21 * x))


def spline_basis(t: Any) -> list[Any]:
    """The four cubic B-splines that are not zero in an interval, at the fraction `t` of it."""
    rest = 1 - t
    return [
        rest * rest * rest / 6,
        2 / 3 + t * t * (t / 2 - 1),
        2 / 3 + rest * rest * (rest / 2 - 1),
        t * t * t / 6,
    ]


def read_table(layout: Layout, table: Tensor, lengths: Tensor) -> Tensor:
    """Each pair's radial weights. `Layout` describes the table."""
    if not layout.knots:
        values, slopes = table.chunk(2) if len(table) else (table, table)
        return (values + (lengths - lengths.detach())[:, None] * slopes) * (lengths < 1)[:, None]
    position = (lengths * layout.knots).clamp(max=layout.knots)
    knot = position.detach().nan_to_num().long()
    factors = torch.stack(spline_basis(position - knot), dim=1)
    columns = knot[:, None] + torch.arange(4, device=knot.device)
    return factors.new_zeros(len(knot), len(table)).scatter(1, columns, factors) @ table


def propagate(
    layout: Layout,
    coefficients: Mapping[Degrees, Tensor],
    embedded: Tensor,
    neighbours: Neighbours,
    radial_weights: Iterable[Tensor],
    weights: Sequence[Weights],
) -> Tensor:
    """The atoms' scalars after the last layer."""
    x, y, z = (neighbours.vectors / neighbours.vectors.norm(dim=1, keepdim=True)).unbind(1)
    harmonics = torch.stack(spherical_harmonics(x, y, z, layout.l_max), dim=1)
    features = [embedded]
    for layer, radial, own in zip(layout.layers, radial_weights, weights, strict=True):
        sent = _mix(features, [own[f"mix_in.{source}"] for source in layer.sources])
        messages = convolve(layer, coefficients, neighbours.pair_index, harmonics, radial, sent)
        mixed = _mix(messages, [own[f"mix_out.{target}"] for target in layer.targets])
        for irrep in layer.connected:
            block, place = features[layer.sources.index(irrep)], layer.targets.index(irrep)
            table = own[f"self_connection.{irrep}"].index_select(0, neighbours.species)
            mixed[place] = mixed[place] + (block.unflatten(0, (len(embedded), -1)) @ table).flatten(0, 1)
        features = _gate(layer, mixed)
    return features[0]


def convolve(
    layer: LayerLayout,
    coefficients: Mapping[Degrees, Tensor],
    pair_index: Tensor,
    harmonics: Tensor,
    weights: Tensor,
    features: Sequence[Tensor],
) -> list[Tensor]:
    """Each atom's sum of messages, for every target. Both atoms of a pair send to each other.

    `harmonics` are those of the vector from the first atom to the second. A message uses the direction
    from its receiver to its sender, so the second atom sees odd degrees with the opposite sign.
    """
    pairs, atoms = len(weights), len(features[0])
    receivers, senders = pair_index.flatten(), pair_index.flip(0).flatten()
    sent = {
        source: block.unflatten(0, (atoms, source.components)).index_select(0, senders)
        for source, block in zip(layer.sources, features, strict=True)
    }
    by_degree = harmonics.split([2 * n + 1 for n in range(len(layer.widths))], dim=1)
    directed = [torch.cat([block, -block if n % 2 else block]) for n, block in enumerate(by_degree)]
    sums: dict[Irrep, list[Tensor]] = {target: [] for target in layer.targets}
    for path, weight in zip(layer.paths, weights.split(layer.path_widths(layer.paths), dim=1), strict=True):
        coupling = coefficients[path.degrees].to(weights.dtype)
        matrices = torch.einsum("ijk,ej->eki", coupling, directed[path.harmonic])
        shape = (path.target.components, layer.width(path.source))
        messages = (matrices @ sent[path.source]).view(2, pairs, *shape) * weight[:, None]
        total = messages.new_zeros(atoms, *shape).index_add(0, receivers, messages.flatten(0, 1))
        sums[path.target].append(total.flatten(0, 1))
    return [torch.cat(blocks, dim=1) for blocks in sums.values()]


def _mix(blocks: Sequence[Tensor], matrices: Sequence[Tensor]) -> list[Tensor]:
    return [block @ (matrix * len(matrix) ** -0.5) for block, matrix in zip(blocks, matrices, strict=True)]


def _gate(layer: LayerLayout, features: Sequence[Tensor]) -> list[Tensor]:
    """Activate the scalars, and scale each other irrep by its own activated scalars."""
    widths = [layer.widths[0], *map(layer.width, layer.gated)]
    scalars, *gates = (SILU_GAIN * silu(features[0])).split(widths, dim=1)
    results = [scalars]
    for target, block in zip(layer.targets[1:], features[1:], strict=True):
        if target.degree == 0:
            results.append(TANH_GAIN * torch.tanh(block))  # an odd function keeps the parity
        else:
            gate = gates[layer.gated.index(target)]
            results.append((block.unflatten(0, (-1, target.components)) * gate[:, None]).flatten(0, 1))
    return results
