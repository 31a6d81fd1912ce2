"""A layer of a radial network that is evaluated for every pair, together with its slopes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hvdtrain.kernels.fused import FusedKernels
from hvdtrain.kernels.phases import Phase, Stack


class DenseWithSlopes(torch.autograd.Function):
    """`silu(values) @ matrix * scale` for rows of values that are followed by as many rows of their slopes.

    A slope is a tangent with respect to the length, so the rows form a `Stack` and SiLU's four kernels apply.
    """

    @staticmethod
    def forward(ctx: Any, kernels: FusedKernels, before: Tensor, matrix: Tensor, scale: float) -> Tensor:
        after = torch.empty_like(before)
        ctx.kernels = kernels
        ctx.scale = scale
        ctx.save_for_backward(before, after, matrix)
        _run_silu(kernels, Stack.FORWARD, _phases(before, Stack.FORWARD), _phases(after, Stack.FORWARD))
        return kernels.product(after, matrix, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        before, after, matrix = ctx.saved_tensors
        kernels = ctx.kernels
        before_gradient = torch.empty_like(before)
        after_gradient = kernels.product(gradient, matrix.T, ctx.scale)
        before_phases = _phases(before, Stack.FORWARD) | _phases(before_gradient, Stack.BACKWARD)
        _run_silu(kernels, Stack.BACKWARD, before_phases, _phases(after_gradient, Stack.BACKWARD))
        return None, before_gradient, kernels.product(after.T, gradient, ctx.scale), None


def _phases(stacked: Tensor, stack: Stack) -> dict[Phase, Tensor]:
    """Return the two halves of a stack, flattened."""
    return dict(zip(stack.phases, stacked.view(2, stacked.numel() // 2), strict=True))


def _run_silu(kernels: FusedKernels, stack: Stack, before: dict[Phase, Tensor], after: dict[Phase, Tensor]) -> None:
    variables = {"before": before, "after": after}
    for phase in stack.phases:
        kernel = kernels.program.silu[phase]
        arrays = [variables[name][its_phase] for name, its_phase in kernel.arrays]
        kernels.run_rows(kernel, len(before[Phase.VALUE]), arrays)
