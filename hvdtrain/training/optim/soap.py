"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each block's gradient covariances."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvdtrain.config.schema import OptimizerConfig
from hvdtrain.training.optim.adam import Adam
from hvdtrain.training.optim.blocks import Axes
from hvdtrain.training.optim.shard import Shard

# A covariance is singular at first, so rounding would choose its basis, and the result would depend on the number of
# ranks. This much of the mean eigenvalue, rising evenly to twice that along the diagonal, chooses instead.
DAMPING = 1e-3
_LONGEST_AXIS = 128  # a basis costs the square of its length, so a longer axis counts as two
_LONGEST_ROTATED = 1024


class _Axis(NamedTuple):
    """One axis of this rank's blocks in a stack. Both tensors are (blocks, length, length)."""

    covariance: Tensor
    basis: Tensor
    blocks_by_rank: list[int]


class Soap(Adam):
    """The SOAP optimizer. Its running means are kept in the rotated bases."""

    usual_betas = (0.95, 0.95)  # the second is also that of the covariances

    def __init__(self, shard: Shard, config: OptimizerConfig) -> None:
        super().__init__(shard, config)
        self._refresh_every = config.refresh_every
        self._largest_step = config.largest_step
        self._axes: dict[tuple[int, int], _Axis] = {}  # by the numbers of the stack and of the axis in it
        for number, stack in enumerate(shard.stacks):
            for place, length in enumerate(stack.block.axes):
                if length <= _LONGEST_ROTATED:
                    basis = shard.weights.new_ones(shard.count(stack), length).diag_embed()
                    self._axes[number, place] = _Axis(torch.zeros_like(basis), basis, stack.blocks_by_rank)
        self._own_axes = {key: axis for key, axis in self._axes.items() if len(axis.basis)}
        self._bases = {key: axis.basis for key, axis in self._own_axes.items()}
        self._inverse_bases = {key: basis.mT for key, basis in self._bases.items()}

    @staticmethod
    def axes_of(name: str, shape: Sequence[int]) -> Axes:
        axes: list[int] = []
        for length in shape:
            if length == 1:
                continue
            # Channels come last, in groups that are mostly a multiple of 32.
            inner = max(n for n in range(1, max(32, math.isqrt(length)) + 1) if length % n == 0)
            axes += [length // inner, inner] if length > _LONGEST_AXIS and inner > 1 else [length]
        return tuple(axes)

    def direction(self, gradient: Tensor, corrections: Tensor) -> Tensor:
        self._rotate(gradient, self._bases, add_to_covariances=True)
        direction = super().direction(gradient, corrections)
        # A refresh turns the mean but not the mean square, which may be almost zero where the mean has arrived.
        if self._largest_step is not None:
            direction.clamp_(-self._largest_step, self._largest_step)
        self._rotate(direction, self._inverse_bases)
        return direction

    def refreshes_after(self, step: int) -> bool:
        is_early_power_of_two = step < self._refresh_every and step.bit_count() == 1
        return step % self._refresh_every == 0 or is_early_power_of_two

    def refresh(self) -> None:
        """Move the bases towards the eigenvectors by one step of orthogonal iteration, and take the mean along."""
        old_to_new = {}
        for key, axis in self._own_axes.items():
            basis = _orthonormal(_damped(axis.covariance) @ axis.basis)
            old_to_new[key] = axis.basis.mT @ basis
            axis.basis.copy_(basis)
        self._rotate(self._mean, old_to_new)

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), *self._bases.values(), *(axis.covariance for axis in self._own_axes.values())]

    def state_dict(self) -> dict[str, Any]:
        joined = self._shard.joined
        return {
            "moments": [joined(self._mean), joined(self._square)],
            "covariances": [joined(axis.covariance, axis.blocks_by_rank) for axis in self._axes.values()],
            "bases": [joined(axis.basis, axis.blocks_by_rank) for axis in self._axes.values()],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        part_of = self._shard.part_of
        for moment, saved in zip((self._mean, self._square), state["moments"], strict=True):
            moment.copy_(part_of(saved))
        for axis, covariance, basis in zip(self._axes.values(), state["covariances"], state["bases"], strict=True):
            axis.covariance.copy_(part_of(covariance, axis.blocks_by_rank))
            axis.basis.copy_(part_of(basis, axis.blocks_by_rank))

    def _rotate(
        self, values: Tensor, bases: Mapping[tuple[int, int], Tensor], add_to_covariances: bool = False
    ) -> None:
        """Bring all blocks into these bases. Each product takes the first axis and leaves it last, which saves copies.

        An axis's covariance is the same however the other axes are rotated, so it is taken on the way.
        """
        for number, stack, blocks in self._shard.by_stack(values):
            rotated = blocks
            for place, length in enumerate(stack.block.axes):
                rows = rotated.reshape(len(blocks), length, -1)
                rotated = rows.mT
                if (number, place) not in bases:
                    continue
                if add_to_covariances:
                    beta = self._beta_of_square
                    self._axes[number, place].covariance.baddbmm_(rows, rotated, beta=beta, alpha=1 - beta)
                rotated = torch.bmm(rotated, bases[number, place])
            blocks.copy_(rotated.reshape(blocks.shape))


def _damped(covariance: Tensor) -> Tensor:
    """Each covariance with its damping, divided by its mean eigenvalue."""
    mean = covariance.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)
    damped = covariance / mean[:, None, None]
    ramp = torch.linspace(DAMPING, 2 * DAMPING, damped.shape[1], dtype=damped.dtype, device=damped.device)
    damped.diagonal(dim1=1, dim2=2).add_(ramp)
    return damped


def _orthonormal(matrices: Tensor) -> Tensor:
    """The Q of each matrix's QR decomposition in which R has a positive diagonal.

    It comes from a Cholesky factor, which a GPU finds for all matrices at once. That squares the condition number, so
    float32 needs the precision of float64, and float64 a second round.
    """
    columns = matrices.double()
    for _ in range(2 if matrices.dtype == torch.float64 else 1):
        lower = torch.linalg.cholesky_ex(columns.mT @ columns).L
        columns = torch.linalg.solve_triangular(lower.mT, columns, upper=True, left=False)
    return columns.to(matrices.dtype)
