"""The network's operations in plain torch. They run on any device and define what the kernels compute."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from hvdtrain.kernels.harmonics import spherical_harmonics
from hvdtrain.kernels.layout import Degrees, Irrep, LayerLayout, Layout

# These keep unit variance through the gate. They are part of the model format, and have the digits of
# e3nn's sampled estimates so that weights carry over from models built on it.
SILU_GAIN = 1.6791767923989418
TANH_GAIN = 1.5937334472592695


def envelope(x: Any) -> Any:
    """Falls from 1 at x = 0 to 0 at x = 1, where its first two derivatives vanish too."""
    cube = x * x * x
    return 1 - cube * cube * (28 - x * (48 - 21 * x))


class ReferenceKernels:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @property
    def description(self) -> str:
        return "plain torch"

    def expand(self, vectors: Tensor) -> Sequence[Tensor]:
        """The Bessel basis and the harmonics of vectors that are given in units of the cutoff."""
        length = vectors.square().sum(1, keepdim=True).sqrt()
        orders = torch.arange(1, self.layout.radial_basis + 1, dtype=vectors.dtype, device=vectors.device)
        basis = torch.sin(length * (math.pi * orders)) * (envelope(length) * (length < 1) / length)
        x, y, z = (vectors / length).unbind(1)
        return basis, torch.stack(spherical_harmonics(x, y, z, self.layout.l_max), dim=1)

    def product(self, left: Tensor, right: Tensor, even_if_slower: bool = False) -> Tensor:
        """A subclass with its own product uses that where it pays, or `even_if_slower`."""
        return left @ right

    def silu(self, values: Tensor) -> Tensor:
        return silu(values)

    def convolve(
        self,
        layer: LayerLayout,
        coefficients: Mapping[Degrees, Tensor],
        pair_index: Tensor,
        harmonics: Tensor,
        weights: Tensor,
        features: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        """Each atom's sum of messages, for every target. Both atoms of a pair send to each other.

        `harmonics` are those of the vector from the first atom to the second. A message uses the direction
        from its receiver to its sender, so the second atom sees odd degrees with the opposite sign.
        """
        channels, pairs, atoms = self.layout.channels, len(weights), len(features[0])
        receivers, senders = pair_index.flatten(), pair_index.flip(0).flatten()
        sent = {
            source: block.view(atoms, source.components, channels).index_select(0, senders)
            for source, block in zip(layer.sources, features, strict=True)
        }
        by_degree = harmonics.split([2 * n + 1 for n in range(self.layout.l_max + 1)], dim=1)
        directed = [torch.cat([block, -block if n % 2 else block]) for n, block in enumerate(by_degree)]
        sums: dict[Irrep, list[Tensor]] = {target: [] for target in layer.targets}
        for path, weight in zip(layer.paths, weights.split(channels, dim=1), strict=True):
            coupling = coefficients[path.degrees].to(weights.dtype)
            matrices = torch.einsum("ijk,ej->eki", coupling, directed[path.harmonic])
            shape = (path.target.components, channels)
            messages = (matrices @ sent[path.source]).view(2, pairs, *shape) * weight[:, None]
            total = messages.new_zeros(atoms, *shape).index_add(0, receivers, messages.flatten(0, 1))
            sums[path.target].append(total.flatten(0, 1))
        return [torch.cat(blocks, dim=1) for blocks in sums.values()]

    def mix_by_species(
        self, layer: LayerLayout, index: Tensor, features: Sequence[Tensor], tables: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """For each connected irrep, an atom's features times matrix number `index[atom]` of its table."""
        return [
            (block.unflatten(0, (len(index), -1)) @ table.index_select(0, index)).flatten(0, 1)
            for block, table in zip(features, tables, strict=True)
        ]

    def gate(self, layer: LayerLayout, features: Sequence[Tensor]) -> Sequence[Tensor]:
        """Activate the scalars, and scale each other irrep by its own activated scalars."""
        scalars, *gates = (SILU_GAIN * silu(features[0])).split(self.layout.channels, dim=1)
        results = [scalars]
        for target, block in zip(layer.targets[1:], features[1:], strict=True):
            if target.degree == 0:
                results.append(TANH_GAIN * torch.tanh(block))  # an odd function keeps the parity
            else:
                gate = gates[layer.gated.index(target)]
                results.append((block.unflatten(0, (-1, target.components)) * gate[:, None]).flatten(0, 1))
        return results
