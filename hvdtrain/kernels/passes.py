"""Running a program on the fused kernels, as one differentiable torch operation of four passes.

The first two give the atoms' scalars and the forces. For a loss on both, the weights' gradient is the rate at which
the energy's gradient changes as the atoms move along the loss's derivative. So the other two passes are the same
two again, for those rates. Unlike autograd's double backward, this works out each weight's gradient once.

Without gradients, as in molecular dynamics, only the first two passes run, and arrays are freed as early as possible.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hvdtrain.kernels.fused import FusedKernels, IndexedPairs
from hvdtrain.kernels.ghosts import GhostRows
from hvdtrain.kernels.inputs import Neighbours, Weights
from hvdtrain.kernels.irreps import SCALAR, Irrep
from hvdtrain.kernels.kernel_types import ConnectionKernel, ConvolutionKernel, Kernel, MixKernel, RowKernel, TorchKernel
from hvdtrain.kernels.phases import Phase, Stack
from hvdtrain.kernels.program import LayerProgram
from hvdtrain.runtime.exchange import Exchange


def propagate(
    kernels: FusedKernels, embedded: Tensor, neighbours: Neighbours, weights: Sequence[Weights], readout: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the scalars of `reference.propagate`, and the gradient of `(scalars * readout).sum()` for the vectors.

    `readout` is a vector, or has a row for each atom. Both results can be differentiated once, with respect to
    everything but the pairs' vectors.
    """
    tables = [layer_weights["table"] for layer_weights in weights]
    for tensor in [embedded, neighbours.vectors, *tables]:
        if not kernels.suits(tensor):
            raise RuntimeError(
                f"The {kernels.description} were built for {kernels.dtype}, and got {tensor.dtype} on "
                f"{tensor.device}. Call use_kernels again after moving or casting the network."
            )
    training = torch.is_grad_enabled()
    with torch.no_grad():
        network = _Network(kernels, neighbours, weights, training)
    if not training:
        return network.predict(embedded, readout)
    all_weights: list[Tensor] = []
    for layer_weights in weights:
        all_weights += layer_weights.values()
    return _Propagation.apply(network, embedded, readout, *all_weights)


class Variable(dict[Phase | Stack, Tensor]):
    """The arrays of one variable by phase, each allocated on first use with the dtype and device of `like`.

    In training, two phases share a stack. Otherwise each array is followed in memory by `spare_rows` for the ghosts.
    """

    def __init__(self, like: Tensor, rows: int, width: int, training: bool, spare_rows: int = 0) -> None:
        self._like = like
        self._rows = rows
        self._width = width
        self._training = training
        self._spare_rows = spare_rows

    def __missing__(self, phase: Phase) -> Tensor:
        if self._training:
            stack = Stack.FORWARD if phase.runs_forward else Stack.BACKWARD
            memory = self[stack] = self._like.new_empty(2 * self._rows, self._width)
            self.update(zip(stack.phases, memory.split_with_sizes((self._rows, self._rows)), strict=True))
        else:
            memory = self._like.new_empty(self._rows + self._spare_rows, self._width)
            self[phase] = memory[: self._rows] if self._spare_rows else memory
        return self[phase]


class _Weight(dict[Phase | Stack, Any]):
    """The arrays of one weight: its value, and its gradient, which is its adjoint tangent and is allocated on use."""

    def __missing__(self, phase: Phase) -> Tensor:
        gradient = self[phase] = torch.empty_like(self[Phase.VALUE])
        return gradient


class _Graph(NamedTuple):
    """What all layers of one prediction share."""

    atoms: int
    atoms_with_ghosts: int
    species: Tensor
    pairs: IndexedPairs
    geometry: Variable
    exchange: Exchange | None
    training: bool


class _Layer:
    """The arrays of one layer in one prediction, and the walk through its steps."""

    def __init__(
        self,
        kernels: FusedKernels,
        program: LayerProgram,
        graph: _Graph,
        inputs: Mapping[Irrep, Variable],
        weights: Weights,
    ) -> None:
        self._kernels = kernels
        self._steps = program.steps
        self._graph = graph
        self._ghosts = GhostRows(graph.exchange, program, graph.training) if graph.exchange else None

        variables = {name: inputs[irrep] for irrep, name in program.inputs.items()}
        for name, (components, width) in program.variables.items():
            if name not in variables:
                spare_rows = self._ghosts.spare_rows.get(name, 0) if self._ghosts else 0
                rows = graph.atoms * components
                variables[name] = Variable(weights["table"], rows, width, graph.training, spare_rows)
        self.outputs = {irrep: variables[name] for irrep, name in program.outputs.items()}
        self.read = variables[program.read] if program.read else None
        self.weights = {name: _Weight({Phase.VALUE: tensor.contiguous()}) for name, tensor in weights.items()}
        self.weights["table"][Phase.ADJOINT_TANGENT] = None  # the convolution makes it
        self._arrays: dict[str, dict] = {"geometry": graph.geometry, **variables, **self.weights}

    def forward(self, phase: Phase) -> None:
        for step in self._steps:
            self._launch(step.kernels[phase])
            if not self._graph.training:  # forces need far less than training, and in dynamics memory limits the size
                self._free(step.last_needed)

    def backward(self, phase: Phase, to_inputs: bool) -> None:
        """Run the steps in reverse. Without `to_inputs`, this phase of the layer's inputs is not needed."""
        training = self._graph.training
        is_last_pass = phase is Phase.ADJOINT_TANGENT or not training
        for step in reversed(self._steps):
            if to_inputs or not step.reads_only_inputs:
                self._launch(step.kernels[phase], to_senders=to_inputs or training)
            if is_last_pass:
                self._free(step.first_written)

    def _launch(self, kernels: Sequence[Kernel], to_senders: bool = True) -> None:
        graph = self._graph
        for kernel in kernels:
            arrays = [self._arrays[name][phase] for name, phase in kernel.arrays]
            match kernel:
                case MixKernel():
                    self._kernels.mix(kernel, graph.atoms, arrays)
                case ConnectionKernel():
                    self._kernels.connect(kernel, graph.species, arrays)
                case RowKernel():
                    self._kernels.run_rows(kernel, graph.atoms, arrays)
                case TorchKernel():
                    kernel.function(graph.pairs.pair_index, *arrays)
                case ConvolutionKernel():
                    launch = partial(self._kernels.convolve, kernel, graph.atoms_with_ghosts, graph.pairs)
                    if self._ghosts:
                        table_gradient = self._ghosts.convolve(kernel, arrays, launch, to_senders)
                    else:
                        table_gradient = launch(arrays)
                    self.weights["table"][Phase.ADJOINT_TANGENT] = table_gradient

    def _free(self, variables: Sequence[str]) -> None:
        for name in variables:
            self._arrays[name].clear()


class _Network:
    """The arrays of one prediction, which training keeps from the first two passes for the last two."""

    def __init__(
        self, kernels: FusedKernels, neighbours: Neighbours, weights: Sequence[Weights], training: bool
    ) -> None:
        layout = kernels.layout
        species = neighbours.species.long().contiguous()
        vectors = neighbours.vectors.contiguous()
        atoms = len(species)
        atoms_with_ghosts = atoms + neighbours.exchange.borrowed if neighbours.exchange else atoms
        pairs = kernels.index_pairs(neighbours.pair_index.long(), atoms_with_ghosts)

        self._kernels = kernels
        self._pair_count = len(vectors)
        self._atoms_share_readout = True
        self._vector = Variable(vectors, self._pair_count, 3, training=False)
        self._vector[Phase.VALUE] = vectors
        self._geometry = Variable(vectors, self._pair_count, (layout.l_max + 1) ** 2, training=False)
        self._embedded = Variable(vectors, atoms, layout.layers[0].source_widths[0], training)

        graph = _Graph(atoms, atoms_with_ghosts, species, pairs, self._geometry, neighbours.exchange, training)
        self._layers: list[_Layer] = []
        features = {SCALAR: self._embedded}
        for layer_layout, layer_weights in zip(layout.layers, weights, strict=True):
            layer = _Layer(kernels, kernels.program.layers[layer_layout], graph, features, layer_weights)
            self._layers.append(layer)
            features = layer.outputs

    def predict(self, embedded: Tensor, readout: Tensor) -> tuple[Tensor, Tensor]:
        """Run the first two passes, and return the scalars and the gradient for the pairs' vectors."""
        self._atoms_share_readout = readout.dim() == 1
        self._embedded[Phase.VALUE].copy_(embedded)
        # A copy, since an output that this object held would make a cycle through autograd's graph.
        scalars = torch.cat(self._forward(Phase.VALUE), dim=1)

        copies = embedded.new_zeros(self._kernels.geometry_copies, *self._geometry[Phase.VALUE].shape)
        self._geometry[Phase.ADJOINT] = copies
        self._backward(Phase.ADJOINT, readout)
        self._geometry[Phase.ADJOINT] = copies[0] if len(copies) == 1 else copies.sum(0)
        self._run_geometry(Phase.ADJOINT)
        return scalars, self._vector.pop(Phase.ADJOINT)

    def gradients(self, of_scalars: Tensor, of_pair_gradients: Tensor) -> list[Tensor | None]:
        """Run the last two passes, from the loss's derivatives with respect to the results of `predict`.

        Return its derivatives with respect to the embedded atoms, the readout and then every weight.
        """
        self._vector[Phase.TANGENT] = of_pair_gradients.contiguous()
        self._embedded[Phase.TANGENT].zero_()
        tangents = self._forward(Phase.TANGENT)
        of_readout = tangents[0] if len(tangents) == 1 else torch.cat(tangents, dim=1)
        if self._atoms_share_readout:
            of_readout = of_readout.sum(0)

        self._backward(Phase.ADJOINT_TANGENT, of_scalars)
        gradients: list[Tensor | None] = [self._embedded[Phase.ADJOINT_TANGENT], of_readout]
        for layer in self._layers:
            gradients += [weight[Phase.ADJOINT_TANGENT] for weight in layer.weights.values()]
        return gradients

    def _forward(self, phase: Phase) -> list[Tensor]:
        """Run a forward pass, and return the scalars of each layer that is read."""
        self._run_geometry(phase)
        read = []
        for layer in self._layers:
            layer.forward(phase)
            if layer.read is not None:
                read.append(layer.read[phase])
        return read

    def _backward(self, phase: Phase, of_read: Tensor) -> None:
        """Run a backward pass, from this phase of the scalars that are read."""
        seeds = of_read.split([layer.read_width for layer in self._kernels.layout.layers], dim=-1)
        for layer, seed in zip(self._layers[::-1], seeds[::-1], strict=True):
            if layer.read is not None:
                if layer is self._layers[-1]:
                    layer.read[phase].copy_(seed)
                else:  # the next layer has already set it
                    layer.read[phase].add_(seed)
            # The embedding does not depend on the positions, so the forces need no adjoint of it.
            to_inputs = layer is not self._layers[0] or phase is Phase.ADJOINT_TANGENT
            layer.backward(phase, to_inputs)

    def _run_geometry(self, phase: Phase) -> None:
        kernel = self._kernels.program.geometry[phase]
        variables = {"vector": self._vector, "geometry": self._geometry}
        arrays = [variables[name][its_phase] for name, its_phase in kernel.arrays]
        self._kernels.run_rows(kernel, self._pair_count, arrays)


class _Propagation(torch.autograd.Function):
    """The four passes as autograd sees them. `forward` takes the weights only so that autograd knows of them."""

    @staticmethod
    def forward(
        ctx: Any, network: _Network, embedded: Tensor, readout: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.network = network
        return network.predict(embedded, readout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_scalars: Tensor, of_pair_gradients: Tensor) -> tuple[Tensor | None, ...]:
        network = vars(ctx).pop("network", None)
        if network is None:
            raise RuntimeError("The fused kernels allow one backward pass for each prediction. Use `kernels: torch`.")
        return None, *network.gradients(of_scalars, of_pair_gradients)
