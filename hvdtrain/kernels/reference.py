"""The network's layers in plain torch. They run on any device and define what the fused kernels compute."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from hvdtrain.kernels.couplings import couple
from hvdtrain.kernels.harmonics import spherical_harmonics
from hvdtrain.kernels.layout import NORM_EPSILON, SCALAR, TANH_GAIN, Degrees, Irrep, LayerLayout, Layout
from hvdtrain.runtime.exchange import Exchange


class Neighbours(NamedTuple):
    vectors: Tensor  # (pairs, 3), from the first atom to the second, in units of the cutoff
    pair_index: Tensor  # (2, pairs)
    species: Tensor  # (atoms,), each atom's matrix in a self-connection
    exchange: Exchange | None = None  # with the owners of the ghosts, which pairs number after the atoms


Features = dict[Irrep, Tensor]
Weights = Mapping[str, Tensor]
"""Of one layer, by the names in `LayerLayout.weight_shapes`, with its radial `table`."""


def spline_basis(t: Any) -> list[Any]:
    """The four cubic B-splines that are not zero in an interval, at the fraction `t` of it."""
    rest = 1 - t
    return [
        rest * rest * rest / 6,
        2 / 3 + t * t * (t / 2 - 1),
        2 / 3 + rest * rest * (rest / 2 - 1),
        t * t * t / 6,
    ]


def read_by_pair(table: Tensor, lengths: Tensor) -> Tensor:
    """From a table of every pair's values and then every pair's slopes."""
    values, slopes = table.chunk(2) if len(table) else (table, table)
    return (values + (lengths - lengths.detach())[:, None] * slopes) * (lengths < 1)[:, None]


def read_table(layout: Layout, table: Tensor, lengths: Tensor) -> Tensor:
    """Each pair's radial weights. `Layout` describes the table."""
    if not layout.knots:
        return read_by_pair(table, lengths)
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
    weights: Iterable[Weights],
) -> Tensor:
    """The scalars of each layer that is read, side by side. Here `table` and `density` have one row for each pair."""
    x, y, z = (neighbours.vectors / neighbours.vectors.norm(dim=1, keepdim=True)).unbind(1)
    harmonics = torch.stack(spherical_harmonics(x, y, z, layout.l_max), dim=1)
    features, read = {SCALAR: embedded[:, None]}, []  # (atoms, components, channels)
    for layer, own in zip(layout.layers, weights, strict=True):
        sent = _mix(features, own, "mix_in", own.get("bias_in"))
        if exchange := neighbours.exchange:
            sent = _with_ghosts(sent, exchange)
        messages = convolve(layer, coefficients, neighbours.pair_index, harmonics, own["table"], sent)
        mixed = _mix(
            {irrep: block[: len(embedded)] for irrep, block in messages.items()}, own, "mix_out", own.get("bias_out")
        )
        kept = {irrep: features[irrep] for irrep in layer.connected}
        shared = layer.self_connection == "shared"
        kept = _mix(kept, own, "skip") if shared else _connect(kept, own, "self_connection", neighbours.species)
        if layer.contraction:
            mixed = _mix(_contract(layer, coefficients, mixed, own, neighbours), own, "mix_product")
        features = mixed | {irrep: mixed[irrep] + block for irrep, block in kept.items()}
        if not layer.contraction:
            features = _gate(layer, _normalise(features, own["norm"]) if layer.norm else features)
        if layer.contraction and layer.contraction.hidden:
            read.append(layer.gain * silu(_mix(features, own, "hidden")[SCALAR]))
        elif layer.is_read:
            read.append(features[SCALAR])
    return torch.cat(read, dim=2)[:, 0]


def convolve(
    layer: LayerLayout,
    coefficients: Mapping[Degrees, Tensor],
    pair_index: Tensor,
    harmonics: Tensor,
    weights: Tensor,
    features: Features,
) -> Features:
    """Each atom's sum of messages, for every target. Both atoms of a pair send to each other.

    `harmonics` are those of the vector from the first atom to the second. A message uses the direction
    from its receiver to its sender, so the second atom sees odd degrees with the opposite sign.
    """
    pairs, atoms = len(weights), len(features[SCALAR])
    receivers, senders = pair_index.flatten(), pair_index.flip(0).flatten()
    sent = {source: block.index_select(0, senders) for source, block in features.items()}
    by_degree = harmonics.split([2 * n + 1 for n in range(math.isqrt(harmonics.shape[1]))], dim=1)
    directed = [torch.cat([block, -block if n % 2 else block]) for n, block in enumerate(by_degree)]
    sums: dict[Irrep, list[Tensor]] = {target: [] for target in layer.targets}
    for path, weight in zip(layer.paths, weights.split(layer.path_widths(layer.paths), dim=1), strict=True):
        coupling = coefficients[path.degrees].to(weights.dtype)
        matrices = torch.einsum("ijk,ej->eki", coupling, directed[path.harmonic])
        shape = (path.target.components, layer.source_width(path.source))
        messages = (matrices @ sent[path.source]).view(2, pairs, *shape) * weight[:, None]
        total = messages.new_zeros(atoms, *shape).index_add(0, receivers, messages.flatten(0, 1))
        sums[path.target].append(total)
    return {target: torch.cat(blocks, dim=2) for target, blocks in sums.items()}


def _with_ghosts(features: Features, exchange: Exchange) -> Features:
    rows = torch.cat([block.flatten(1) for block in features.values()], dim=1)
    blocks = torch.cat([rows, exchange.fetch(rows)]).split([math.prod(b.shape[1:]) for b in features.values()], dim=1)
    return {
        irrep: longer.unflatten(1, own.shape[1:]) for (irrep, own), longer in zip(features.items(), blocks, strict=True)
    }


def _mix(features: Features, weights: Weights, name: str, bias: Tensor | None = None) -> Features:
    mixed = {irrep: block @ (weights[f"{name}.{irrep}"] * block.shape[2] ** -0.5) for irrep, block in features.items()}
    return mixed if bias is None else mixed | {SCALAR: mixed[SCALAR] + bias[:, None]}


def _connect(features: Features, weights: Weights, name: str, species: Tensor) -> Features:
    return {irrep: block @ weights[f"{name}.{irrep}"].index_select(0, species) for irrep, block in features.items()}


def _normalise(features: Features, weights: Tensor) -> Features:
    squares = [block.square().sum((1, 2), keepdim=True) / irrep.components**2 for irrep, block in features.items()]
    inverse = torch.rsqrt(torch.stack(squares).mean(0) + NORM_EPSILON)
    factors = weights[:, None].split([block.shape[2] for block in features.values()], dim=2)
    return {irrep: block * inverse * own for (irrep, block), own in zip(features.items(), factors, strict=True)}


def _gate(layer: LayerLayout, features: Features) -> Features:
    """Activate the scalars, and scale each other irrep by its own activated scalars."""
    widths = [layer.widths[0], *map(layer.width, layer.gated)]
    scalars, *gates = (layer.gain * silu(features[SCALAR])).split(widths, dim=2)
    results = {SCALAR: scalars}
    for target in layer.targets[1:]:
        if target.degree == 0:
            results[target] = TANH_GAIN * torch.tanh(features[target])  # an odd function keeps the parity
        else:
            results[target] = features[target] * gates[layer.gated.index(target)]
    return results


def _contract(
    layer: LayerLayout,
    coefficients: Mapping[Degrees, Tensor],
    mixed: Features,
    weights: Weights,
    neighbours: Neighbours,
) -> Features:
    own, atoms = layer.contraction, len(neighbours.species)
    assert own is not None
    factors = list((_connect(mixed, weights, "select", neighbours.species) if own.selects else mixed).values())
    if own.density:
        shares = weights["density"].repeat(2, 1)
        density = shares.new_zeros(atoms + 1, 1).index_add(0, neighbours.pair_index.flatten().clamp(max=atoms), shares)[
            :-1
        ]
        factors = [block / (1 + density[:, None]) for block in factors]
    sums = {irrep: factors[0].new_zeros(atoms, irrep.components, layer.widths[0]) for irrep in own.outputs}
    by_coupling = weights["product"][:, None].split(layer.widths[0], dim=2)
    for coupling, values, weight in zip(
        own.couplings, couple(own.couplings, coefficients, factors), by_coupling, strict=True
    ):
        irrep = Irrep.of_harmonics(coupling.degree)
        sums[irrep] = sums[irrep] + weight * values
    return sums
