"""Makes kernels into functions that torch can differentiate twice."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hvdtrain.kernels.operations import Phase

Shapes = Sequence[Sequence[int]]
# Runs a phase on some tensors, and returns new tensors of these shapes.
Launch = Callable[[Phase, Sequence[Tensor], Shapes], tuple[Tensor, ...]]


def differentiable(launch: Launch, inputs: Sequence[Tensor], output_shapes: Shapes) -> tuple[Tensor, ...]:
    return _Forward.apply(launch, output_shapes, *inputs)


def is_wanted(node: Any) -> bool:
    """Whether the backward pass under way leads through `node`. torch's own operators ask the same."""
    return node is not None and (hasattr(node, "variable") or torch._C._will_engine_execute_node(node))


class Product(torch.autograd.Function):
    """`left @ right`, worked out by `multiply`."""

    @staticmethod
    def forward(ctx: Any, multiply: Callable[[Tensor, Tensor], Tensor], left: Tensor, right: Tensor) -> Tensor:
        ctx.multiply = multiply
        ctx.save_for_backward(left, right)
        return multiply(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        run = partial(Product.apply, ctx.multiply) if torch.is_grad_enabled() else ctx.multiply
        (to_left, _), (to_right, _) = ctx.next_functions
        return (
            None,
            run(gradient, right.T) if is_wanted(to_left) else None,
            run(left.T, gradient) if is_wanted(to_right) else None,
        )


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, output_shapes: Shapes, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.launch = launch
        ctx.save_for_backward(*inputs)
        return launch(Phase.FORWARD, inputs, output_shapes)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        run = _Backward.apply if torch.is_grad_enabled() else _launch_backward
        return None, None, *run(ctx.launch, len(inputs), *inputs, *gradients)


def _launch_backward(launch: Launch, inputs: int, *tensors: Tensor) -> tuple[Tensor, ...]:
    return launch(Phase.BACKWARD, tensors, [tensor.shape for tensor in tensors[:inputs]])


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Launch, inputs: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.launch = launch
        ctx.save_for_backward(*tensors)
        return _launch_backward(launch, inputs, *tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        shapes = [tensor.shape for tensor in tensors]
        return None, None, *ctx.launch(Phase.DOUBLE_BACKWARD, (*tensors, *gradients), shapes)
