"""The blocks that combine an atom's channels linearly, and the bias that can follow them."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from torch import Tensor

from hvdtrain.kernels.blocks.base import Block, Counts, ReferenceInputs, Shapes, StepSettings, Tensors
from hvdtrain.kernels.irreps import SCALAR, Irrep
from hvdtrain.kernels.kernel_types import ConnectionKernel, Kernel, LinearMap, MixKernel, TorchKernel
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.steps import LinearStep, Step


@dataclass(frozen=True)
class _Linear(Block):
    """A block with a weight, such as `mix_in.1o`, for each of `irreps`."""

    irreps: Sequence[Irrep]

    def _weight(self, irrep: Irrep) -> str:
        return f"{self.name}.{irrep}"

    def _maps(self) -> list[LinearMap]:
        return [
            LinearMap(
                inputs=self.source.variable(irrep),
                table=self._weight(irrep),
                outputs=self.result.variable(irrep),
                components=irrep.components,
                height=self.source.widths[irrep],
                width=self.result.widths[irrep],
            )
            for irrep in self.irreps
        ]


class Mix(_Linear):
    """Multiplies each irrep by a matrix that all atoms share, divided by the root of its number of inputs."""

    def weight_shapes(self, counts: Counts) -> Shapes:
        return {linear.table: (linear.height, linear.width) for linear in self._maps()}

    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        result = {}
        for irrep in self.irreps:
            matrix = inputs.weights[self._weight(irrep)]
            result[irrep] = source[irrep] @ (matrix * self.source.widths[irrep] ** -0.5)
        return result

    def steps(self, settings: StepSettings) -> list[Step]:
        return [LinearStep(self.name, MixKernel, self._maps())]


class Connection(_Linear):
    """Multiplies each irrep by the matrix of the atom's species, which is used as it is."""

    def weight_shapes(self, counts: Counts) -> Shapes:
        return {linear.table: (counts.species, linear.height, linear.width) for linear in self._maps()}

    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        result = {}
        for irrep in self.irreps:
            matrices = inputs.weights[self._weight(irrep)].index_select(0, inputs.neighbours.species)
            result[irrep] = source[irrep] @ matrices
        return result

    def steps(self, settings: StepSettings) -> list[Step]:
        return [LinearStep(self.name, ConnectionKernel, self._maps())]


class Bias(Block):
    """Adds a row of weights for each atom to the scalars of a result that is already set. It reads no source."""

    def weight_shapes(self, counts: Counts) -> Shapes:
        return {self.name: (counts.atoms, self.result.widths[SCALAR])}

    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        return {SCALAR: inputs.weights[self.name][:, None]}

    def steps(self, settings: StepSettings) -> list[Step]:
        return [_BiasStep(self.name, reads=[], writes=[self.result.variable(SCALAR)])]


class _BiasStep(Step):
    """A bias does not change as atoms move, so only two phases have work."""

    def kernels(self, name: str, phase: Phase, filled: Set[str]) -> list[Kernel]:
        arrays = [(self.writes[0], phase), (self.name, phase)]
        if phase is Phase.VALUE:
            return [TorchKernel(name, phase, _add_bias, arrays)]
        if phase is Phase.ADJOINT_TANGENT:
            return [TorchKernel(name, phase, _copy_gradient, arrays)]
        return []


def _add_bias(pair_index: Tensor, scalars: Tensor, bias: Tensor) -> None:
    scalars.add_(bias)


def _copy_gradient(pair_index: Tensor, scalars_gradient: Tensor, bias_gradient: Tensor) -> None:
    bias_gradient.copy_(scalars_gradient)
