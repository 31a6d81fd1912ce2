"""A network's layers on generated kernels, differentiated by hand in four passes.

The first two give the atoms' scalars and the forces. For a loss on both, the weights' gradient is the rate at which
the energy's own gradient changes as the atoms move along the loss's derivative. So the other two passes are the same
two again, for those rates. Unlike autograd's double backward, this works out each weight's gradient once.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.kernels.ghosts import WithGhosts
from hvdtrain.kernels.layout import SCALAR, LayerLayout
from hvdtrain.kernels.operations import (
    ConnectionKernel,
    ConvolutionKernel,
    Kernel,
    MixKernel,
    RowKernel,
    Stack,
    TorchKernel,
)
from hvdtrain.kernels.reference import Neighbours, Weights


class Variable(dict[Phase | Stack, Tensor]):
    """An array in each phase, allocated on first use. In training, two phases share a stack, and otherwise
    `spare` rows follow it in memory."""

    def __init__(self, like: Tensor, rows: int, width: int, training: bool, spare: int = 0) -> None:
        self._like, self._rows, self._width, self._training, self._spare = like, rows, width, training, spare

    def __missing__(self, phase: Phase) -> Tensor:
        if self._training:
            stack = Stack.FORWARD if phase.runs_forward else Stack.BACKWARD
            whole = self[stack] = self._like.new_empty(2 * self._rows, self._width)
            self.update(zip(stack.phases, whole.split_with_sizes((self._rows, self._rows)), strict=True))
        else:
            whole = self._like.new_empty(self._rows + self._spare, self._width)
            self[phase] = whole[: self._rows] if self._spare else whole
        return self[phase]


class _Weight(dict[Phase | Stack, Any]):
    """Its gradient is its adjoint tangent."""

    def __missing__(self, phase: Phase) -> Tensor:
        gradient = self[phase] = torch.empty_like(self[Phase.VALUE])
        return gradient


def _arrays(kernel: Kernel, variables: Mapping[str, Mapping[Any, Any]]) -> list[Any]:
    return [variables[name][phase] for name, phase in kernel.arrays]


class _Layer:
    def __init__(self, network: "_Network", layout: LayerLayout, inputs: Mapping[str, Variable], own: Weights) -> None:
        self._kernels, self._atoms, self._training = network.kernels, network.atoms, network.training
        self._species, self._index, program = network.species, network.index, network.kernels.program.layers[layout]
        self._steps, self._with_ghosts = program.steps, network.with_ghosts
        self._ghosts = network.exchange and WithGhosts(network.exchange, program.variables, network.training)
        spare = self._ghosts.spare_rows if self._ghosts else {}
        variables = {
            name: Variable(own["table"], self._atoms * components, width, self._training, spare.get(name, 0))
            for name, (components, width) in program.variables.items()
            if name not in inputs
        }
        self.outputs = {n.replace("output", "input"): v for n, v in variables.items() if n.startswith("output")}
        self.read = variables[program.read] if layout.is_read else None
        self.weights = {name: _Weight({Phase.VALUE: tensor.contiguous()}) for name, tensor in own.items()}
        self.weights["table"][Phase.ADJOINT_TANGENT] = None  # the convolution makes it
        self._named: dict[str, dict] = {"geometry": network.geometry, **inputs, **variables, **self.weights}

    def forward(self, phase: Phase) -> None:
        for step in self._steps:
            self._run(step.kernels[phase])
            if not self._training:  # forces need far less than training, and in dynamics memory limits the size
                self._forget(step.last_needed)

    def backward(self, phase: Phase, to_inputs: bool = True) -> None:
        for step in reversed(self._steps):
            if to_inputs or not step.reads_only_inputs:
                self._run(step.kernels[phase], to_inputs or self._training)
            if phase is Phase.ADJOINT_TANGENT or not self._training:
                self._forget(step.first_written)

    def _run(self, kernels: Sequence[Kernel], to_senders: bool = True) -> None:
        for kernel in kernels:
            arrays = _arrays(kernel, self._named)
            match kernel:
                case MixKernel():
                    self._kernels.mix(kernel, self._atoms, arrays)
                case ConnectionKernel():
                    self._kernels.connect(kernel, self._species, arrays)
                case RowKernel():
                    self._kernels.run(kernel, self._atoms, arrays)
                case TorchKernel():
                    kernel.function(self._index[0], *arrays)
                case ConvolutionKernel():
                    run = partial(self._kernels.convolve, kernel, self._with_ghosts, self._index)
                    gradient = self._ghosts.convolve(kernel, arrays, run, to_senders) if self._ghosts else run(arrays)
                    self.weights["table"][Phase.ADJOINT_TANGENT] = gradient

    def _forget(self, names: Sequence[str]) -> None:
        for name in names:
            self._named[name].clear()


class _Network:
    def __init__(
        self, kernels: GeneratedKernels, neighbours: Neighbours, weights: Sequence[Weights], training: bool
    ) -> None:
        self.kernels, self.training, self.species = kernels, training, neighbours.species.long().contiguous()
        vectors, self.atoms, layout = neighbours.vectors.contiguous(), len(neighbours.species), kernels.layout
        self.exchange = neighbours.exchange
        self.with_ghosts = self.atoms + (self.exchange.borrowed if self.exchange else 0)
        self.index, self._pairs = kernels.index_pairs(neighbours.pair_index.long(), self.with_ghosts), len(vectors)
        self._vector = Variable(vectors, self._pairs, 3, training=False)
        self._vector[Phase.VALUE] = vectors
        self.geometry = Variable(vectors, self._pairs, (layout.l_max + 1) ** 2, training=False)
        self._embedded = Variable(vectors, self.atoms, layout.layers[0].source_widths[0], training)
        self._layers: list[_Layer] = []
        self._same_readout = True
        features = {f"input_{SCALAR}": self._embedded}
        for layer, own in zip(layout.layers, weights, strict=True):
            self._layers.append(_Layer(self, layer, features, own))
            features = self._layers[-1].outputs

    def predict(self, embedded: Tensor, readout: Tensor) -> tuple[Tensor, Tensor]:
        self._embedded[Phase.VALUE].copy_(embedded)
        # A copy, since an output that this object held would make a cycle through autograd's graph.
        scalars, self._same_readout = torch.cat(self._forward(Phase.VALUE), dim=1), readout.dim() == 1
        adjoint = embedded.new_zeros(self.kernels.geometry_copies, *self.geometry[Phase.VALUE].shape)
        self.geometry[Phase.ADJOINT] = adjoint
        self._backward(Phase.ADJOINT, readout)
        self.geometry[Phase.ADJOINT] = adjoint[0] if len(adjoint) == 1 else adjoint.sum(0)
        self._run_geometry(Phase.ADJOINT)
        return scalars, self._vector.pop(Phase.ADJOINT)

    def gradients(self, of_scalars: Tensor, of_pair_gradients: Tensor) -> list[Tensor | None]:
        """From the loss's derivatives with respect to what `predict` gave, those for what it and `__init__` took."""
        self._vector[Phase.TANGENT] = of_pair_gradients.contiguous()
        self._embedded[Phase.TANGENT].zero_()
        first, *others = self._forward(Phase.TANGENT)
        of_readout = torch.cat([first, *others], dim=1) if others else first
        of_readout = of_readout.sum(0) if self._same_readout else of_readout
        self._backward(Phase.ADJOINT_TANGENT, of_scalars)
        gradients = [weight[Phase.ADJOINT_TANGENT] for layer in self._layers for weight in layer.weights.values()]
        return [self._embedded[Phase.ADJOINT_TANGENT], of_readout, *gradients]

    def _forward(self, phase: Phase) -> list[Tensor]:
        self._run_geometry(phase)
        read = []
        for layer in self._layers:
            layer.forward(phase)
            read += [] if layer.read is None else [layer.read[phase]]
        return read

    def _backward(self, phase: Phase, of_read: Tensor) -> None:
        seeds = list(of_read.split([layer.read_width for layer in self.kernels.layout.layers], dim=-1))
        for layer in reversed(self._layers):
            seed = seeds.pop()
            if layer.read is not None:
                (Tensor.copy_ if layer is self._layers[-1] else Tensor.add_)(layer.read[phase], seed)
            layer.backward(phase, to_inputs=bool(seeds) or phase is Phase.ADJOINT_TANGENT)

    def _run_geometry(self, phase: Phase) -> None:
        kernel = self.kernels.program.geometry[phase]
        self.kernels.run(kernel, self._pairs, _arrays(kernel, {"vector": self._vector, "geometry": self.geometry}))


class _Propagation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: _Network, embedded: Tensor, readout: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
        """The network's weights follow, so that autograd knows of them."""
        ctx.network = network
        return network.predict(embedded, readout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if (network := vars(ctx).pop("network", None)) is None:
            raise RuntimeError("The fused kernels allow one backward pass for each prediction. Use `kernels: torch`.")
        return None, *network.gradients(*gradients)


def propagate(
    kernels: GeneratedKernels,
    embedded: Tensor,
    neighbours: Neighbours,
    weights: Sequence[Weights],
    readout: Tensor,
) -> tuple[Tensor, Tensor]:
    """As `reference.propagate`, with the gradient of `(scalars * readout).sum()` for the pairs' vectors.

    `readout` is a vector, or has a row for each atom. Both results can be differentiated once, with respect to
    everything but the vectors.
    """
    for tensor in (embedded, neighbours.vectors, *(own["table"] for own in weights)):
        if not kernels.suits(tensor):
            raise RuntimeError(
                f"The {kernels.description} were built for {kernels.dtype}, and got {tensor.dtype} on "
                f"{tensor.device}. Call use_kernels again after moving or casting the network."
            )
    training = torch.is_grad_enabled()
    with torch.no_grad():
        network = _Network(kernels, neighbours, weights, training)
    if training:
        return _Propagation.apply(network, embedded, readout, *(tensor for own in weights for tensor in own.values()))
    return network.predict(embedded, readout)


class DenseWithSlopes(torch.autograd.Function):
    """`silu(values) @ matrix * scale` for rows of values that are followed by as many rows of their slopes."""

    @staticmethod
    def forward(ctx: Any, kernels: GeneratedKernels, before: Tensor, matrix: Tensor, scale: float) -> Tensor:
        after = torch.empty_like(before)
        ctx.kernels, ctx.scale = kernels, scale
        ctx.save_for_backward(before, after, matrix)
        _silu(kernels, Stack.FORWARD, before=_halves(before, Stack.FORWARD), after=_halves(after, Stack.FORWARD))
        return kernels.product(after, matrix, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (before, after, matrix), kernels = ctx.saved_tensors, ctx.kernels
        of_before, of_after = torch.empty_like(before), kernels.product(gradient, matrix.T, ctx.scale)
        known = _halves(before, Stack.FORWARD) | _halves(of_before, Stack.BACKWARD)
        _silu(kernels, Stack.BACKWARD, before=known, after=_halves(of_after, Stack.BACKWARD))
        return None, of_before, kernels.product(after.T, gradient, ctx.scale), None


def _halves(whole: Tensor, stack: Stack) -> dict[Phase, Tensor]:
    return dict(zip(stack.phases, whole.view(2, whole.numel() // 2), strict=True))


def _silu(kernels: GeneratedKernels, stack: Stack, **variables: dict[Phase, Tensor]) -> None:
    for kernel in (kernels.program.silu[phase] for phase in stack.phases):
        kernels.run(kernel, len(variables["before"][Phase.VALUE]), _arrays(kernel, variables))
