"""The weights of one round of message passing."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels.layout import LayerLayout
from hvdtrain.models.radial import new_matrices

_LARGEST_JOINED = 50_000  # weights; copying a larger stack costs more than the launches that it saves


class Layer(nn.Module):
    """Matrices are (inputs, outputs). A self-connection is a stack of them, which each element mixes in its own way
    or in which each has one to itself. A skip is one matrix for all elements."""

    def __init__(
        self, layout: LayerLayout, radial_sizes: Sequence[int], stacked: int, heads: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.radial = new_matrices([*radial_sizes, layout.radial_width], dtype)
        self.mix_in, self.mix_out, self.self_connection, self.skip = (nn.ParameterDict() for _ in range(4))
        shapes = layout.weight_shapes(species=stacked, atoms=heads)
        # Irrep by irrep. The order decides which random numbers a seed gives each matrix.
        later = (f"{role}.{target}" for target in layout.targets for role in ("mix_out", "self_connection", "skip"))
        for name in (*(f"mix_in.{source}" for source in layout.sources), *filter(shapes.__contains__, later)):
            role, irrep = name.split(".")
            getattr(self, role)[irrep] = torch.randn(shapes[name], dtype=dtype)
        self.norm = nn.Parameter(torch.ones(shapes["norm"][1], dtype=dtype)) if layout.norm else None
        self.biases = nn.ParameterDict(
            {side: torch.zeros(shapes[f"bias_{side}"], dtype=dtype) for side in ("in", "out") if layout.biases}
        )

    def weights_for(self, graph: Graph) -> dict[str, Tensor]:
        """All but the self-connection."""
        roles = {"mix_in": self.mix_in, "mix_out": self.mix_out, "skip": self.skip}
        weights = {f"{role}.{irrep}": matrix for role, own in roles.items() for irrep, matrix in own.items()}
        weights |= {f"bias_{side}": rows.index_select(0, graph.atom_heads) for side, rows in self.biases.items()}
        return weights if self.norm is None else weights | {"norm": self.norm.expand(len(graph.species), -1)}

    def separate_tables(self, species: Tensor) -> dict[str, Tensor]:
        """The self-connection of these species, where the stacks have a matrix for each element."""
        return {
            f"self_connection.{irrep}": stack.index_select(0, species) * stack.shape[1] ** -0.5
            for irrep, stack in self.self_connection.items()
        }


def self_connection_tables(layers: Sequence[Layer], mixtures: Tensor, scale: float) -> list[dict[str, Tensor]]:
    """`mixtures` are (species, stacked). Self-connections of the same shape are mixed in one product."""
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for stack in chain(*(layer.self_connection.values() for layer in layers)):
        by_shape.setdefault(stack.shape, []).append(stack)
    scaled = {inputs: mixtures * (scale * inputs**-0.5) for inputs in {shape[1] for shape in by_shape}}
    tables = {shape: iter(_mixed(scaled[shape[1]], group)) for shape, group in by_shape.items()}
    return [
        {f"self_connection.{irrep}": next(tables[stack.shape]) for irrep, stack in layer.self_connection.items()}
        for layer in layers
    ]


def _mixed(mixtures: Tensor, stacks: list[Tensor]) -> Sequence[Tensor]:
    shape = stacks[0].shape[1:]
    if len(stacks) == 1 or stacks[0].numel() > _LARGEST_JOINED:
        return [(mixtures @ stack.flatten(1)).unflatten(1, shape) for stack in stacks]
    return mixtures.expand(len(stacks), -1, -1).bmm(torch.stack(stacks).flatten(2)).unflatten(2, shape).unbind()
