"""Muon (Jordan et al., 2024): orthogonalised momentum for matrices, and AdamW for the rest.

torch.optim.Muon works in bfloat16, whose rounding would make the result depend on the number of ranks.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hvdtrain.training.optim.adam import Adam
from hvdtrain.training.optim.blocks import Axes

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_UPDATE_RMS = 0.4  # about that of Adam's updates, so that one learning rate suits both kinds of parameter


class Muon(Adam):
    """Takes AdamW's step, but replaces that of each weight matrix by its orthogonalised momentum."""

    @staticmethod
    def axes_of(name: str, shape: Sequence[int]) -> Axes:
        if len(shape) > 1 and min(shape) > 1 and "embed" not in name:
            return math.prod(shape[:-1]), shape[-1]
        return ()

    def direction(self, gradient: Tensor, corrections: Tensor) -> Tensor:
        direction = super().direction(gradient, corrections)
        nesterov = gradient.lerp_(self._mean, self._beta_of_mean)
        pairs = zip(self._shard.by_stack(nesterov), self._shard.by_stack(direction), strict=True)
        for (_, stack, matrices), (_, _, replaced) in pairs:
            torch.mul(orthogonalise(matrices), _UPDATE_RMS * math.sqrt(max(stack.block.axes)), out=replaced)
        return direction


def orthogonalise(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values moved to about 1.

    The Newton–Schulz iteration runs on the small Gram matrices, so the long side enters only two products.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    scaled = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-9)

    def factor_for(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        return factor

    gram = scaled @ scaled.mT
    total = factor = factor_for(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = factor_for(gram)
        total = factor @ total
    return total @ scaled
