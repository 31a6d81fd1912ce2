"""A convolution over one rank's part of a structure, whose pairs also reach other ranks' atoms.

Only the convolution reads rows for those ghosts. In training they exist only while it runs, which keeps a rank's memory
near its share. Otherwise few arrays are alive at once, and room for the ghosts saves copying them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvdtrain.kernels.kernel_types import ArrayName, ConvolutionKernel
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.program import LayerProgram
from hvdtrain.runtime.exchange import Exchange


class GhostRows:
    """Adds the ghosts' rows to the arrays of one layer's convolution, and exchanges them with their owners.

    A ghost sends its features. What it receives is dropped, since its owner works that out.
    """

    def __init__(self, exchange: Exchange, program: LayerProgram, training: bool) -> None:
        self._exchange = exchange
        self._program = program
        self._training = training
        self._fetched: dict[ArrayName, Tensor] = {}  # kept for the later passes
        self.spare_rows = {
            name: exchange.borrowed * program.variables[name].components for name in program.sent + program.messages
        }

    def convolve(
        self,
        kernel: ConvolutionKernel,
        arrays: Sequence[Tensor],
        launch: Callable[[list[Tensor]], Tensor | None],
        to_senders: bool,
    ) -> Tensor | None:
        """Return what `launch` gives for the arrays with the ghosts' rows.

        Without `to_senders`, nothing reads what a backward pass gives the sent features, so it is not sent home.
        """
        phase = kernel.phase
        local = dict(zip(kernel.arrays, arrays, strict=True))
        sent = [(name, phase) for name in self._program.sent]
        if phase.runs_forward:
            fetched = self._exchanged(self._exchange.fetch, [local[array] for array in sent], self._exchange.owned)
            self._fetched.update(zip(sent, fetched, strict=True))
            written = [(name, phase) for name in self._program.messages]
        else:
            written = sent

        extended = {array: self._extended(array, tensor, array not in written) for array, tensor in local.items()}
        table_gradient = launch(list(extended.values()))
        if self._training:
            for array in written:
                local[array].copy_(extended[array][: len(local[array])])

        if to_senders and not phase.runs_forward:
            ghost_rows = [extended[array][len(local[array]) :] for array in sent]
            del extended  # frees the other copies before the exchange allocates
            returned = self._exchanged(self._exchange.send_home, ghost_rows, self._exchange.borrowed)
            for array, rows in zip(sent, returned, strict=True):
                local[array].add_(rows)

        last_phase = Phase.ADJOINT_TANGENT if self._training else Phase.ADJOINT
        if phase is last_phase:
            self._fetched.clear()
        return table_gradient

    def _extended(self, array: ArrayName, tensor: Tensor, is_read: bool) -> Tensor:
        """Return an array with rows for the ghosts. If it is read, they hold the fetched features or else zeros."""
        variable, _ = array
        if variable not in self.spare_rows:
            return tensor
        rows, width = tensor.shape
        shape = rows + self.spare_rows[variable], width
        if self._training:
            extended = tensor.new_empty(shape)
            if is_read:
                extended[:rows] = tensor
        else:
            extended = tensor.as_strided(shape, (width, 1))
        if is_read:
            extended[rows:] = self._fetched.get(array, 0)
        return extended

    def _exchanged(self, exchange: Callable[[Tensor], Tensor], tensors: Sequence[Tensor], atoms: int) -> list[Tensor]:
        """Return what arrives for each of the sent variables, which all travel in one exchange."""
        shapes = [self._program.variables[name] for name in self._program.sent]
        sizes = [components * width for components, width in shapes]
        by_atom = [tensor.view(atoms, size) for tensor, size in zip(tensors, sizes, strict=True)]
        arrived = exchange(torch.cat(by_atom, dim=1))
        return [
            columns.reshape(len(arrived) * shape.components, shape.width)
            for columns, shape in zip(arrived.split(sizes, dim=1), shapes, strict=True)
        ]
