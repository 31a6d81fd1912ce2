"""A network's layers on generated kernels, differentiated by hand in four passes.

The first two give the atoms' scalars and the forces. For a loss on both, the weights' gradient is the rate at which
the energy's own gradient changes as the atoms move along the loss's derivative. So the other two passes are the same
two again, for those rates. Unlike autograd's double backward, this works out each weight's gradient once.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.generated import Connection, GeneratedKernels
from hvdtrain.kernels.layout import SCALAR, Irrep, LayerLayout
from hvdtrain.kernels.operations import Kernel
from hvdtrain.kernels.reference import LayerWeights, Neighbours

# A weight's gradient is valueᵀ · adjoint tangent + tangentᵀ · adjoint. Stacked in this order, that is one product.
_STACKS = {True: (Phase.VALUE, Phase.TANGENT), False: (Phase.ADJOINT_TANGENT, Phase.ADJOINT)}


class Variable(dict[Phase, Tensor]):
    """An array in each phase, allocated on first use. In training, two phases share a `stack`."""

    def __init__(self, like: Tensor, rows: int, width: int, training: bool) -> None:
        self._like, self._rows, self._width, self._training = like, rows, width, training
        self.stack: dict[bool, Tensor] = {}  # by whether its phases run forward

    def __missing__(self, phase: Phase) -> Tensor:
        if self._training:
            stack = self.stack[phase.runs_forward] = self._like.new_empty(2 * self._rows, self._width)
            self.update(zip(_STACKS[phase.runs_forward], stack.split_with_sizes((self._rows, self._rows)), strict=True))
        else:
            self[phase] = self._like.new_empty(self._rows, self._width)
        return self[phase]


Variables = Mapping[str, Mapping[Phase, Any]]


def _arrays(kernel: Kernel, variables: Variables) -> list[Any]:
    return [variables[name][phase] for name, phase in kernel.arrays]


class _Layer:
    """inputs → mix_in → sent → convolution → messages → mix_out and self-connection → mixed → gate → outputs"""

    def __init__(
        self, network: "_Network", layout: LayerLayout, inputs: dict[Irrep, Variable], table: Tensor, own: LayerWeights
    ) -> None:
        self._kernels, self._layout, self._inputs, self._weights = network.kernels, layout, inputs, own
        self._species, self._index, self._training = network.species, network.index, network.training
        self._convolution, self._gate = self._kernels.plan.layers[layout]

        def variables(widths: Mapping[Irrep, int]) -> dict[Irrep, Variable]:
            atoms = len(self._species)
            return {i: Variable(table, atoms * i.components, width, self._training) for i, width in widths.items()}

        self._sent = variables({source: layout.width(source) for source in layout.sources})
        self._messages, self._mixed = variables(layout.message_widths), variables(layout.widths_before_gate)
        self.outputs = variables({target: layout.width(target) for target in layout.targets})
        groups = {"sent": self._sent, "message": self._messages, "mixed": self._mixed, "output": self.outputs}
        self._named: dict[str, Mapping[Phase, Any]] = {
            f"{name}_{irrep}": variable for name, group in groups.items() for irrep, variable in group.items()
        }
        self._named |= {"geometry": network.geometry, "table": {Phase.VALUE: table, Phase.ADJOINT_TANGENT: None}}

    def forward(self, phase: Phase) -> None:
        self._mix(self._inputs, self._weights.mix_in, self._sent, phase)
        self._convolve(phase)
        self._mix(self._messages, self._weights.mix_out, self._mixed, phase)
        self._connect(Connection.OUTPUTS, phase)
        self._kernels.run(self._gate[phase], len(self._species), _arrays(self._gate[phase], self._named))
        if not self._training:
            self._forget(self._inputs, self._messages)

    def backward(self, phase: Phase, to_inputs: bool = True) -> Tensor | None:
        self._kernels.run(self._gate[phase], len(self._species), _arrays(self._gate[phase], self._named))
        self._mix(self._mixed, self._weights.mix_out, self._messages, phase)
        table_gradient = self._convolve(phase)
        if to_inputs:
            self._mix(self._sent, self._weights.mix_in, self._inputs, phase)
            self._connect(Connection.INPUTS, phase)
        if not self._training:
            self._forget(self._sent, self._messages, self._mixed, self.outputs)
        return table_gradient

    def weight_gradients(self) -> Iterator[Tensor]:
        """In the order of LayerWeights."""
        for before, after in ((self._inputs, self._sent), (self._messages, self._mixed)):
            for irrep, variable in before.items():
                values = variable.stack[True]
                yield self._kernels.product(values.T, after[irrep].stack[False], values.shape[1] ** -0.5)
        if connected := self._layout.connected:
            tables = list(map(torch.empty_like, self._weights.self_connection))
            factors = (
                (self._inputs[irrep].stack[True], table, self._mixed[irrep].stack[False])
                for irrep, table in zip(connected, tables, strict=True)
            )
            self._kernels.connect(self._layout, Connection.TABLES, self._species, list(chain(*factors)))
            yield from tables

    def _mix(
        self, read: dict[Irrep, Variable], matrices: Sequence[Tensor], written: dict[Irrep, Variable], phase: Phase
    ) -> None:
        for (irrep, variable), matrix in zip(read.items(), matrices, strict=True):
            right = matrix if phase.runs_forward else matrix.T
            self._kernels.product(variable[phase], right, matrix.shape[0] ** -0.5, written[irrep][phase])

    def _convolve(self, phase: Phase) -> Tensor | None:
        kernel = self._convolution[phase]
        return self._kernels.convolve(kernel, len(self._species), self._index, _arrays(kernel, self._named))

    def _connect(self, wanted: Connection, phase: Phase) -> None:
        if connected := self._layout.connected:
            factors = (
                (self._inputs[irrep][phase], table, self._mixed[irrep][phase])
                for irrep, table in zip(connected, self._weights.self_connection, strict=True)
            )
            self._kernels.connect(self._layout, wanted, self._species, list(chain(*factors)))

    def _forget(self, *groups: dict[Irrep, Variable]) -> None:
        """Forces need far less than training, and in molecular dynamics memory limits the size."""
        for group in groups:
            for variable in group.values():
                variable.clear()


class _Network:
    def __init__(
        self, kernels: GeneratedKernels, neighbours: Neighbours, weights: Sequence[Tensor], training: bool
    ) -> None:
        """`weights` are each layer's table, followed by its LayerWeights."""
        self.kernels, self.training, self.species = kernels, training, neighbours.species.long().contiguous()
        vectors, atoms, layout = neighbours.vectors.contiguous(), len(neighbours.species), kernels.layout
        self.index, self._pairs = kernels.index_pairs(neighbours.pair_index.long(), atoms), len(vectors)
        self._vector = Variable(vectors, len(vectors), 3, training=False)
        self._vector[Phase.VALUE] = vectors
        self.geometry = Variable(vectors, len(vectors), (layout.l_max + 1) ** 2, training=False)
        self._embedded = Variable(vectors, atoms, layout.layers[0].widths[0], training)
        self._layers: list[_Layer] = []
        features, rest = {SCALAR: self._embedded}, (tensor.contiguous() for tensor in weights)
        for layer in layout.layers:
            table, counts = next(rest), map(len, (layer.sources, layer.targets, layer.connected))
            own = LayerWeights(*(list(islice(rest, count)) for count in counts))
            self._layers.append(_Layer(self, layer, features, table, own))
            features = self._layers[-1].outputs
        self._scalars = features[SCALAR]

    def predict(self, embedded: Tensor, readout: Tensor) -> tuple[Tensor, Tensor]:
        self._embedded[Phase.VALUE].copy_(embedded)
        # A copy, since an output that this object held would make a cycle through autograd's graph.
        scalars = self._forward(Phase.VALUE).clone()
        self._scalars[Phase.ADJOINT].copy_(readout)
        adjoint = embedded.new_zeros(self.kernels.geometry_copies, *self.geometry[Phase.VALUE].shape)
        self.geometry[Phase.ADJOINT] = adjoint
        for layer in reversed(self._layers):
            layer.backward(Phase.ADJOINT, to_inputs=layer is not self._layers[0])
        self.geometry[Phase.ADJOINT] = adjoint[0] if len(adjoint) == 1 else adjoint.sum(0)
        self._run_geometry(Phase.ADJOINT)
        return scalars, self._vector.pop(Phase.ADJOINT)

    def gradients(self, of_scalars: Tensor, of_pair_gradients: Tensor) -> list[Tensor | None]:
        """From the loss's derivatives with respect to what `predict` gave, those for what it and `__init__` took."""
        self._vector[Phase.TANGENT] = of_pair_gradients.contiguous()
        self._embedded[Phase.TANGENT].zero_()
        of_readout = self._forward(Phase.TANGENT).sum(0)
        self._scalars[Phase.ADJOINT_TANGENT].copy_(of_scalars)
        gradients: list[Tensor | None] = []
        while self._layers:  # each is freed as soon as it is done
            layer = self._layers.pop()
            gradients[:0] = [layer.backward(Phase.ADJOINT_TANGENT), *layer.weight_gradients()]
        return [self._embedded[Phase.ADJOINT_TANGENT], of_readout, *gradients]

    def _forward(self, phase: Phase) -> Tensor:
        self._run_geometry(phase)
        for layer in self._layers:
            layer.forward(phase)
        return self._scalars[phase]

    def _run_geometry(self, phase: Phase) -> None:
        kernel = self.kernels.plan.geometry[phase]
        self.kernels.run(kernel, self._pairs, _arrays(kernel, {"vector": self._vector, "geometry": self.geometry}))


class _Propagation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: GeneratedKernels, neighbours: Neighbours, embedded: Tensor, readout: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.network = _Network(kernels, neighbours, weights, training=True)
        return ctx.network.predict(embedded, readout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if (network := vars(ctx).pop("network", None)) is None:
            raise RuntimeError("The fused kernels allow one backward pass for each prediction. Use `kernels: torch`.")
        return None, None, *network.gradients(*gradients)


def propagate(
    kernels: GeneratedKernels,
    embedded: Tensor,
    neighbours: Neighbours,
    tables: Sequence[Tensor],
    weights: Sequence[LayerWeights],
    readout: Tensor,
) -> tuple[Tensor, Tensor]:
    """As `reference.propagate`, with the gradient of `(scalars @ readout).sum()` for the pairs' vectors.

    Both can be differentiated once, with respect to everything but the vectors.
    """
    flat = [tensor for table, own in zip(tables, weights, strict=True) for tensor in (table, *chain(*own))]
    for tensor in (embedded, neighbours.vectors, *tables):
        if not kernels.suits(tensor):
            raise RuntimeError(
                f"The {kernels.description} were built for {kernels.dtype}, and got {tensor.dtype} on "
                f"{tensor.device}. Call use_kernels again after moving or casting the network."
            )
    if torch.is_grad_enabled():
        return _Propagation.apply(kernels, neighbours, embedded, readout, *flat)
    return _Network(kernels, neighbours, flat, training=False).predict(embedded, readout)


class DenseWithSlopes(torch.autograd.Function):
    """`silu(values) @ matrix * scale` for rows of values that are followed by as many rows of their slopes."""

    @staticmethod
    def forward(ctx: Any, kernels: GeneratedKernels, before: Tensor, matrix: Tensor, scale: float) -> Tensor:
        after = torch.empty_like(before)
        ctx.kernels, ctx.scale = kernels, scale
        ctx.save_for_backward(before, after, matrix)
        _silu(kernels, _STACKS[True], before=_halves(before, True), after=_halves(after, True))
        return kernels.product(after, matrix, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (before, after, matrix), kernels = ctx.saved_tensors, ctx.kernels
        of_before, of_after = torch.empty_like(before), kernels.product(gradient, matrix.T, ctx.scale)
        known = _halves(before, True) | _halves(of_before, False)
        _silu(kernels, _STACKS[False], before=known, after=_halves(of_after, False))
        return None, of_before, kernels.product(after.T, gradient, ctx.scale), None


def _halves(stack: Tensor, forward: bool) -> dict[Phase, Tensor]:
    return dict(zip(_STACKS[forward], stack.view(2, stack.numel() // 2), strict=True))


def _silu(kernels: GeneratedKernels, phases: Sequence[Phase], **variables: dict[Phase, Tensor]) -> None:
    for kernel in (kernels.plan.silu[phase] for phase in phases):
        kernels.run(kernel, len(variables["before"][Phase.VALUE]), _arrays(kernel, variables))
