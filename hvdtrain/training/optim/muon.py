"""Muon (Jordan et al., 2024) over the flat weights: orthogonalised momentum for matrices, AdamW for the rest.

torch.optim.Muon works in bfloat16, whose rounding would make the result depend on the number of ranks.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from hvdtrain.training.optim.optimizer import Optimizer

_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.999
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_UPDATE_RMS = 0.4  # about that of Adam's updates, so that one learning rate suits both kinds of parameter


class Muon(Optimizer):
    """Takes AdamW's step, but replaces that of each weight matrix by its orthogonalised momentum."""

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        flat, state = self._flat, self._state
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(flat), exp_avg_sq=torch.zeros_like(flat))
        state["step"] += 1
        mean = state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM)
        square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - _SQUARES_MOMENTUM)
        spread = (square / (1 - _SQUARES_MOMENTUM ** state["step"])).sqrt_().add_(1e-8)
        update = (mean / (1 - _MOMENTUM ** state["step"])).div_(spread)

        self._replace_for_matrices(update, nesterov=gradient.lerp(mean, _MOMENTUM))
        flat.mul_(1 - learning_rate * self._weight_decay).sub_(update, alpha=learning_rate)

    def _replace_for_matrices(self, update: Tensor, nesterov: Tensor) -> None:
        updates, directions = self._weights.split(update), self._weights.split(nesterov)
        names_by_shape = defaultdict(list)
        for name, tensor in updates.items():
            if tensor.dim() > 1 and min(tensor.shape) > 1 and "embed" not in name:
                names_by_shape[tensor.flatten(0, -2).shape].append(name)
        for shape, names in names_by_shape.items():  # equal shapes share their products
            matrices = torch.stack([directions[name].flatten(0, -2) for name in names])
            size = _UPDATE_RMS * math.sqrt(max(shape))
            for name, matrix in zip(names, orthogonalise(matrices) * size, strict=True):
                updates[name].copy_(matrix.reshape(updates[name].shape))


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
