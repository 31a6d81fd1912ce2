"""The steps that torch does itself. Each function gives a step's kernels in one phase."""

import torch
from torch import Tensor

from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.operations import Kernel, TorchKernel


def bias(variable: str, weight: str, name: str, phase: Phase) -> list[Kernel]:
    functions = {
        Phase.VALUE: lambda _, values, biases: values.add_(biases),
        Phase.ADJOINT_TANGENT: lambda _, rates, gradient: gradient.copy_(rates),
    }
    return (
        [TorchKernel(name, phase, functions[phase], [(variable, phase), (weight, phase)])] if phase in functions else []
    )


def total(read: str, written: str, name: str, phase: Phase) -> list[Kernel]:
    """Gives every channel the sum over all channels. That map is its own transpose."""
    arrays = [(read, phase), (written, phase)][:: 1 if phase.runs_forward else -1]
    return [TorchKernel(name, phase, lambda _, source, result: result.copy_(source.sum(1, keepdim=True)), arrays)]


def density(variable: str, name: str, phase: Phase) -> list[Kernel]:
    """Gives every channel of an atom the sum of its pairs' shares. All ghosts count as one more atom."""
    known = [("geometry", Phase.VALUE), ("density", Phase.VALUE), (variable, phase)]
    speeds, gradient = ("geometry", Phase.TANGENT), ("density", Phase.ADJOINT_TANGENT)
    function, more = {
        Phase.VALUE: (_density, []),
        Phase.TANGENT: (_density, [speeds]),
        Phase.ADJOINT: (_density_adjoint, [("geometry", Phase.ADJOINT)]),
        Phase.ADJOINT_TANGENT: (_density_gradient, [(variable, Phase.ADJOINT), speeds, gradient]),
    }[phase]
    return [TorchKernel(name, phase, function, known + more)]  # type: ignore[arg-type]


def _density(index: Tensor, geometry: Tensor, table: Tensor, result: Tensor, speeds: Tensor | None = None) -> None:
    values, slopes = table.view(2, len(geometry)) * (geometry[:, 0] < 1)
    shares = values if speeds is None else slopes * speeds[:, 0]
    sums = shares.new_zeros(len(result) + 1).index_add_(0, index.flatten().clamp(max=len(result)), shares.repeat(2))
    result.copy_(sums[:-1, None])


def _of_pairs(index: Tensor, geometry: Tensor, adjoint: Tensor) -> Tensor:
    return torch.nn.functional.pad(adjoint.sum(1), (0, 1))[index.clamp(max=len(adjoint))].sum(0) * (geometry[:, 0] < 1)


def _density_adjoint(index: Tensor, geometry: Tensor, table: Tensor, adjoint: Tensor, of_geometry: Tensor) -> None:
    of_geometry[0, :, 0].addcmul_(table[len(geometry) :, 0], _of_pairs(index, geometry, adjoint))


def _density_gradient(
    index: Tensor, geometry: Tensor, _: Tensor, rates: Tensor, adjoint: Tensor, speeds: Tensor, gradient: Tensor
) -> None:
    parts = _of_pairs(index, geometry, rates), _of_pairs(index, geometry, adjoint) * speeds[:, 0]
    torch.cat(parts, out=gradient.view(-1))
