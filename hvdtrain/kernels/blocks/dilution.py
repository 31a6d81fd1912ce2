"""The division of an atom's messages by a learnt density of its neighbours, which some MACE models have."""

from collections.abc import Callable, Sequence, Set

import torch
from torch import Tensor

from hvdtrain.kernels.blocks.base import Block, Counts, Features, ReferenceInputs, Shapes, StepSettings, Tensors
from hvdtrain.kernels.expressions import Expression, Value
from hvdtrain.kernels.formulas import Values
from hvdtrain.kernels.irreps import SCALAR
from hvdtrain.kernels.kernel_types import Kernel, TorchKernel
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.steps import FormulaStep, PlacedFormula, Step


class Dilution(Block):
    """Divides an atom's features by one more than its density, which is the sum of its pairs' shares.

    The weight `density` has every pair's share and then, for the fused kernels, every pair's slope. The shares of all
    ghosts go to one extra atom, which is dropped.
    """

    def weight_shapes(self, counts: Counts) -> Shapes:
        return {"density": (2 * counts.pairs, 1)}

    def reference(self, source: Tensors, inputs: ReferenceInputs) -> Tensors:
        atoms = len(inputs.neighbours.species)
        receivers = inputs.neighbours.pair_index.flatten().clamp(max=atoms)
        shares = inputs.weights["density"].repeat(2, 1)
        density = shares.new_zeros(atoms + 1, 1).index_add(0, receivers, shares)[:-1]
        return {irrep: values / (1 + density[:, None]) for irrep, values in source.items()}

    def temporaries(self) -> list[Features]:
        return [Features("density", {SCALAR: self.source.widths[SCALAR]})]

    def steps(self, settings: StepSettings) -> list[Step]:
        (density,) = self.temporaries()
        formulas = []
        for irrep, width in self.result.widths.items():
            arguments = {"before": self.source.argument(irrep), "density": density.argument(SCALAR)}
            formulas.append(PlacedFormula(_diluted, width, arguments, {"after": self.result.place(irrep)}))
        return [_DensityStep("density", reads=[], writes=density.variables), FormulaStep(self.name, formulas)]


def _diluted(before: Sequence[Value], density: Sequence[Value]) -> Values:
    root = Expression("inverse_root", density[0] + 1)
    return {"after": [x * (root * root) for x in before]}


class _DensityStep(Step):
    """Gives every channel of an atom the sum of its pairs' shares. Its four phases are written by hand."""

    def kernels(self, name: str, phase: Phase, filled: Set[str]) -> list[Kernel]:
        (density,) = self.writes
        arrays = [("geometry", Phase.VALUE), ("density", Phase.VALUE), (density, phase)]
        function: Callable[..., None] = _sum_shares
        if phase is Phase.TANGENT:
            arrays.append(("geometry", Phase.TANGENT))
        elif phase is Phase.ADJOINT:
            function = _add_length_adjoints
            arrays.append(("geometry", Phase.ADJOINT))
        elif phase is Phase.ADJOINT_TANGENT:
            function = _find_share_gradients
            arrays += [(density, Phase.ADJOINT), ("geometry", Phase.TANGENT), ("density", Phase.ADJOINT_TANGENT)]
        return [TorchKernel(name, phase, function, arrays)]


def _sum_shares(
    pair_index: Tensor, geometry: Tensor, table: Tensor, density: Tensor, geometry_tangent: Tensor | None = None
) -> None:
    """Set the density's value or, if the geometry's tangent is given, its tangent."""
    atoms = len(density)
    values, slopes = table.view(2, len(geometry)) * (geometry[:, 0] < 1)
    shares = values if geometry_tangent is None else slopes * geometry_tangent[:, 0]
    sums = shares.new_zeros(atoms + 1).index_add_(0, pair_index.flatten().clamp(max=atoms), shares.repeat(2))
    density.copy_(sums[:-1, None])


def _share_adjoints(pair_index: Tensor, geometry: Tensor, adjoint: Tensor) -> Tensor:
    """Return the derivative with respect to each pair's share, from that with respect to the atoms' densities."""
    by_atom = torch.nn.functional.pad(adjoint.sum(1), (0, 1))
    return by_atom[pair_index.clamp(max=len(adjoint))].sum(0) * (geometry[:, 0] < 1)


def _add_length_adjoints(
    pair_index: Tensor, geometry: Tensor, table: Tensor, adjoint: Tensor, geometry_adjoint: Tensor
) -> None:
    """Add to the lengths in the first copy of the geometry's adjoint (see `FusedKernels.geometry_copies`)."""
    length_adjoints = geometry_adjoint[0, :, 0]
    slopes = table[len(geometry) :, 0]
    length_adjoints.addcmul_(slopes, _share_adjoints(pair_index, geometry, adjoint))


def _find_share_gradients(
    pair_index: Tensor,
    geometry: Tensor,
    table: Tensor,
    adjoint_tangent: Tensor,
    adjoint: Tensor,
    geometry_tangent: Tensor,
    gradient: Tensor,
) -> None:
    """Set the loss's derivative with respect to every pair's share, and then to every pair's slope."""
    value_gradients = _share_adjoints(pair_index, geometry, adjoint_tangent)
    slope_gradients = _share_adjoints(pair_index, geometry, adjoint) * geometry_tangent[:, 0]
    torch.cat([value_gradients, slope_gradients], out=gradient.view(-1))
