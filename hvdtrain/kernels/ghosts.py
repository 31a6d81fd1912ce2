"""A convolution over one rank's part of a structure, whose pairs also reach other ranks' atoms.

Only the convolution ever has rows for those ghosts, and only while it runs, which keeps a rank's memory near its share.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.operations import ConvolutionKernel
from hvdtrain.runtime.exchange import Exchange


class WithGhosts:
    """For one layer. A ghost sends its features, and what it receives is dropped, since its owner works that out."""

    def __init__(self, exchange: Exchange, variables: dict[str, tuple[int, int]]) -> None:
        self._exchange = exchange
        self._shapes = {name: shape for name, shape in variables.items() if name.startswith(("sent", "message"))}
        self._sent = [name for name in self._shapes if name.startswith("sent")]
        self._fetched: dict[tuple[str, Phase], Tensor] = {}

    def convolve(
        self, kernel: ConvolutionKernel, arrays: Sequence[Tensor], run: Callable[[list[Tensor]], Tensor | None]
    ) -> Tensor | None:
        phase, owned, ghosts = kernel.phase, self._exchange.owned, self._exchange.borrowed
        own = dict(zip(kernel.arrays, arrays, strict=True))
        if phase.runs_forward:
            blocks = self._exchanged(self._exchange.fetch, [own[name, phase] for name in self._sent], owned)
            self._fetched |= {(name, phase): block for name, block in zip(self._sent, blocks, strict=True)}
        written = [name for name in self._shapes if (name in self._sent) != phase.runs_forward]
        whole = dict(own)
        for (name, its_phase), array in own.items():
            if name in self._shapes:
                whole[name, its_phase] = longer = array.new_empty(
                    (owned + ghosts) * self._shapes[name][0], array.shape[1]
                )
                if name not in written or its_phase is not phase:
                    longer[: len(array)], longer[len(array) :] = array, self._fetched.get((name, its_phase), 0)
        gradient = run(list(whole.values()))
        if phase.runs_forward:
            for name in written:
                own[name, phase].copy_(whole[name, phase][: len(own[name, phase])])
        else:
            tails = [whole[name, phase][len(own[name, phase]) :] for name in written]
            for name, returned in zip(written, self._exchanged(self._exchange.send_home, tails, ghosts), strict=True):
                torch.add(whole[name, phase][: len(returned)], returned, out=own[name, phase])
        return gradient

    def _exchanged(self, exchange: Callable[[Tensor], Tensor], blocks: Sequence[Tensor], atoms: int) -> list[Tensor]:
        """All irreps travel together."""
        shapes = [self._shapes[name] for name in self._sent]
        sizes = [components * width for components, width in shapes]
        rows = exchange(torch.cat([block.view(atoms, size) for block, size in zip(blocks, sizes, strict=True)], dim=1))
        parts = zip(rows.split(sizes, dim=1), shapes, strict=True)
        return [part.reshape(len(rows) * components, width) for part, (components, width) in parts]
