"""What the C and the Triton kernels share: the shapes and the order of each operation's arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hvdtrain.kernels.autograd import Shapes
from hvdtrain.kernels.harmonics import Term, nonzero_terms
from hvdtrain.kernels.layout import Degrees, LayerLayout, Layout
from hvdtrain.kernels.operations import Convolution, Expansion, Gate, Operation, Silu
from hvdtrain.kernels.reference import ReferenceKernels


def _terms(coefficients: Mapping[Degrees, Tensor]) -> dict[Degrees, list[Term]]:
    return {degrees: nonzero_terms(tensor) for degrees, tensor in coefficients.items()}


class GeneratedKernels(ReferenceKernels, ABC):
    """The coefficients are compiled in, so other coefficients need another instance."""

    def __init__(self, layout: Layout, coefficients: Mapping[Degrees, Tensor], dtype: torch.dtype) -> None:
        super().__init__(layout)
        self.dtype, self._terms = dtype, _terms(coefficients)

    def has(self, coefficients: Mapping[Degrees, Tensor]) -> bool:
        return _terms(coefficients) == self._terms

    def expand(self, vectors: Tensor) -> Sequence[Tensor]:
        pairs = len(vectors)
        shapes = [(pairs, self.layout.radial_basis), (pairs, (self.layout.l_max + 1) ** 2)]
        return self._apply(Expansion(), [vectors], shapes, pairs)

    def silu(self, values: Tensor) -> Tensor:
        return self._apply(Silu(), [values], [values.shape], values.numel())[0]

    def convolve(
        self,
        layer: LayerLayout,
        coefficients: Mapping[Degrees, Tensor],
        pair_index: Tensor,
        harmonics: Tensor,
        weights: Tensor,
        features: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        atoms, channels = features[0].shape
        shapes = [(atoms * t.components, len(layer.paths_to(t)) * channels) for t in layer.targets]
        return self._apply(Convolution(layer), [harmonics, weights, *features], shapes, atoms, len(weights), pair_index)

    def gate(self, layer: LayerLayout, features: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = [(block.shape[0], self.layout.channels) for block in features]
        return self._apply(Gate(layer), features, shapes, len(features[0]))

    @abstractmethod
    def _apply(
        self,
        operation: Operation,
        inputs: Sequence[Tensor],
        output_shapes: Shapes,
        rows: int,
        others: int = 0,
        index: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """`others` counts the pairs of a convolution, or the species of a self-connection."""
