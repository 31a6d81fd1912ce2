"""A convolution over one rank's part of a structure, whose pairs also reach other ranks' atoms.

Only the convolution reads rows for those ghosts. In training they exist only while it runs, which keeps a rank's memory
near its share. Otherwise few arrays are alive at once, and room for the ghosts saves copying them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.operations import ConvolutionKernel
from hvdtrain.runtime.exchange import Exchange


class WithGhosts:
    """For one layer. A ghost sends its features, and what it receives is dropped, since its owner works that out."""

    def __init__(self, exchange: Exchange, variables: dict[str, tuple[int, int]], training: bool) -> None:
        self._exchange, self._training = exchange, training
        self._shapes = {name: shape for name, shape in variables.items() if name.startswith(("sent", "message"))}
        self._sent = [name for name in self._shapes if name.startswith("sent")]
        self._fetched: dict[tuple[str, Phase], Tensor] = {}
        self.spare_rows = {name: exchange.borrowed * components for name, (components, _) in self._shapes.items()}

    def convolve(
        self,
        kernel: ConvolutionKernel,
        arrays: Sequence[Tensor],
        run: Callable[[list[Tensor]], Tensor | None],
        to_senders: bool,
    ) -> Tensor | None:
        """Without `to_senders`, nothing reads what a backward pass gives the sent features."""
        phase, owned, ghosts = kernel.phase, self._exchange.owned, self._exchange.borrowed
        own = dict(zip(kernel.arrays, arrays, strict=True))
        if phase.runs_forward:
            blocks = self._exchanged(self._exchange.fetch, [own[name, phase] for name in self._sent], owned)
            self._fetched |= {(name, phase): block for name, block in zip(self._sent, blocks, strict=True)}
        written = [name for name in self._shapes if (name in self._sent) != phase.runs_forward]
        whole = dict(own)
        for (name, its_phase), array in own.items():
            if name in self._shapes:
                is_read = name not in written or its_phase is not phase
                whole[name, its_phase] = longer = self._longer(array, self.spare_rows[name], is_read)
                if is_read:
                    longer[len(array) :] = self._fetched.get((name, its_phase), 0)
        gradient = run(list(whole.values()))
        for name in written if self._training else ():
            own[name, phase].copy_(whole[name, phase][: len(own[name, phase])])
        if to_senders and not phase.runs_forward:
            tails = [whole[name, phase][len(own[name, phase]) :] for name in written]
            del whole, longer
            for name, returned in zip(written, self._exchanged(self._exchange.send_home, tails, ghosts), strict=True):
                own[name, phase].add_(returned)
        if phase is Phase.ADJOINT_TANGENT or not (self._training or phase.runs_forward):
            self._fetched.clear()
        return gradient

    def _longer(self, array: Tensor, spare: int, is_read: bool) -> Tensor:
        shape = len(array) + spare, array.shape[1]
        if not self._training:
            return array.as_strided(shape, (shape[1], 1))
        longer = array.new_empty(shape)
        if is_read:
            longer[: len(array)] = array
        return longer

    def _exchanged(self, exchange: Callable[[Tensor], Tensor], blocks: Sequence[Tensor], atoms: int) -> list[Tensor]:
        """All irreps travel together."""
        shapes = [self._shapes[name] for name in self._sent]
        sizes = [components * width for components, width in shapes]
        rows = exchange(torch.cat([block.view(atoms, size) for block, size in zip(blocks, sizes, strict=True)], dim=1))
        parts = zip(rows.split(sizes, dim=1), shapes, strict=True)
        return [part.reshape(len(rows) * components, width) for part, (components, width) in parts]
