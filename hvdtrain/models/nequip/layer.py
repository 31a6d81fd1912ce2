"""The weights of one round of message passing."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels.layout import LayerLayout, Products
from hvdtrain.models.radial import new_matrices

_LARGEST_JOINED = 50_000  # weights; copying a larger stack costs more than the launches that it saves
_SCALE_PER_FACTOR = 0.5  # so that a new layer is mostly linear; part of the model format
_SHARE_OF_ALIKE_ELEMENTS = 0.1  # likewise


class ProductWeights(nn.Module):
    """The weight of each coupling and channel: one for all elements, and what each element adds to it."""

    _scales: Tensor

    def __init__(self, products: Products, elements: int, elements_alike: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self._element_share = _SHARE_OF_ALIKE_ELEMENTS if elements_alike else 1.0
        self.shared = nn.Parameter(torch.randn(len(products.couplings), products.width, dtype=dtype))
        self.by_element = nn.Parameter(torch.zeros(elements, *self.shared.shape, dtype=dtype))
        kinds = [(coupling.degree, len(coupling.steps)) for coupling in products.couplings]
        counts = Counter(kinds)
        scales = [_SCALE_PER_FACTOR**steps / counts[degree, steps] ** 0.5 for degree, steps in kinds]
        self.register_buffer("_scales", torch.tensor(scales, dtype=dtype)[:, None], persistent=False)

    def forward(self, graph: Graph) -> Tensor:
        """Return each atom's weights, as (atoms, couplings × channels)."""
        weights = torch.add(self.shared, self.by_element, alpha=self._element_share) * self._scales
        return weights.flatten(1).index_select(0, graph.species)


class Layer(nn.Module):
    """The weights of one layer of NequIP.

    Matrices are (inputs, outputs). A self-connection is a stack of them, which each element mixes in its own way or in
    which each has one to itself. A skip is one matrix for all elements.
    """

    def __init__(
        self,
        layout: LayerLayout,
        radial_sizes: Sequence[int],
        stacked: int,
        elements: int,
        elements_alike: bool,
        heads: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.radial = new_matrices([*radial_sizes, layout.radial_width], dtype)
        self.mix_in = nn.ParameterDict()
        self.mix_out = nn.ParameterDict()
        self.self_connection = nn.ParameterDict()
        self.skip = nn.ParameterDict()
        self.mix_product = nn.ParameterDict()
        shapes = layout.weight_shapes(species=stacked, atoms=heads)
        # Irrep by irrep. The order decides which random numbers a seed gives each matrix.
        for source in layout.sources:
            self.mix_in[str(source)] = torch.randn(shapes[f"mix_in.{source}"], dtype=dtype)
        for target in layout.targets:
            for role in ("mix_out", "self_connection", "skip", "mix_product"):
                if f"{role}.{target}" in shapes:
                    getattr(self, role)[str(target)] = torch.randn(shapes[f"{role}.{target}"], dtype=dtype)
        self.product: ProductWeights | None = None
        if layout.products:
            self.product = ProductWeights(layout.products, elements, elements_alike, dtype)
        self.norm = nn.Parameter(torch.ones(shapes["norm"][1], dtype=dtype)) if layout.norm else None
        sides = ("in", "out") if layout.biases else ()
        self.biases = nn.ParameterDict({side: torch.zeros(shapes[f"bias_{side}"], dtype=dtype) for side in sides})

    def weights_for(self, graph: Graph) -> dict[str, Tensor]:
        """Return the weights under the kernels' names, apart from the radial ones and the self-connection."""
        weights = {}
        for role in ("mix_in", "mix_out", "skip", "mix_product"):
            for irrep, matrix in getattr(self, role).items():
                weights[f"{role}.{irrep}"] = matrix
        for side, rows in self.biases.items():
            weights[f"bias_{side}"] = rows.index_select(0, graph.atom_heads)
        if self.product is not None:
            weights["product"] = self.product(graph)
        if self.norm is not None:
            weights["norm"] = self.norm.expand(len(graph.species), -1)
        return weights

    def separate_tables(self, species: Tensor) -> dict[str, Tensor]:
        """Return the self-connection of these species, where the stacks have a matrix for each element."""
        return {
            f"self_connection.{irrep}": stack.index_select(0, species) * stack.shape[1] ** -0.5
            for irrep, stack in self.self_connection.items()
        }


def self_connection_tables(layers: Sequence[Layer], mixtures: Tensor, scale: float) -> list[dict[str, Tensor]]:
    """Return each layer's self-connection, with one matrix for each species.

    `mixtures` are (species, stacked). Self-connections of the same shape are mixed in one product.
    """
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for layer in layers:
        for stack in layer.self_connection.values():
            by_shape.setdefault(stack.shape, []).append(stack)
    input_widths = {shape[1] for shape in by_shape}
    scaled_mixtures = {width: mixtures * (scale * width**-0.5) for width in input_widths}
    mixed = {shape: iter(_mixed(scaled_mixtures[shape[1]], stacks)) for shape, stacks in by_shape.items()}
    tables = []
    for layer in layers:  # in the order of the first loop, so each stack meets its own table
        stacks = layer.self_connection.items()
        tables.append({f"self_connection.{irrep}": next(mixed[stack.shape]) for irrep, stack in stacks})
    return tables


def _mixed(mixtures: Tensor, stacks: list[Tensor]) -> Sequence[Tensor]:
    """Return a (species, inputs, outputs) table for each of some stacks of the same shape."""
    shape = stacks[0].shape[1:]
    if len(stacks) == 1 or stacks[0].numel() > _LARGEST_JOINED:
        return [(mixtures @ stack.flatten(1)).unflatten(1, shape) for stack in stacks]
    tables = mixtures.expand(len(stacks), -1, -1).bmm(torch.stack(stacks).flatten(2))
    return tables.unflatten(2, shape).unbind()
