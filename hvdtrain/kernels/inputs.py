"""What the reference and the fused kernels are both given: the pairs of a graph, and each layer's weights."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from hvdtrain.runtime.exchange import Exchange


class Neighbours(NamedTuple):
    """The atoms of a graph and its pairs, each of which is listed once."""

    vectors: Tensor  # (pairs, 3), from the first atom to the second, in units of the cutoff
    pair_index: Tensor  # (2, pairs)
    species: Tensor  # (atoms,), which picks each atom's matrix where every species has one
    exchange: Exchange | None = None  # with the owners of the ghosts, which pairs number after the atoms


Weights = Mapping[str, Tensor]
"""One layer's weights, by the names in `LayerLayout.weight_shapes`, and its radial `table`."""
