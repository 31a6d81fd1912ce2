"""SOAP (Vyas et al., 2024) over the flat weights: Adam in the eigenbases of each tensor's gradient covariances."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.optim.optimizer import Optimizer
from hvdtrain.training.optim.weights import FlatWeights

MOMENTUM = 0.95  # of both moments and of the covariances
STEPS_PER_REFRESH = 10
# A covariance is singular at first, so rounding would choose its basis, and the result would depend on the number of
# ranks. This much of the mean eigenvalue, rising evenly to twice that along the diagonal, chooses instead.
DAMPING = 1e-3
LONGEST_AXIS = 128  # a basis costs the square of its length, so a longer axis counts as two
_LONGEST_ROTATED = 1024


def axes_of(shape: Sequence[int]) -> tuple[int, ...]:
    """The lengths of the axes along which a tensor of this shape is rotated."""
    axes: list[int] = []
    for length in shape:
        if length == 1:
            continue
        # Channels come last, in blocks that are mostly a multiple of 32.
        inner = max(n for n in range(1, max(32, math.isqrt(length)) + 1) if length % n == 0)
        axes += [length // inner, inner] if length > LONGEST_AXIS and inner > 1 else [length]
    return tuple(axes)


class Soap(Optimizer):
    """The SOAP optimizer. Tensors with equal axes form a group, and share their products.

    The moments are kept in the rotated bases.
    """

    def __init__(self, weights: FlatWeights, weight_decay: float, ranks: Ranks) -> None:
        super().__init__(weights, weight_decay)
        self._ranks = ranks
        groups = defaultdict(list)  # for each shape, where its tensors' entries are in the flat weights
        for _, places in sorted(weights.split(torch.arange(len(self._flat))).items()):
            groups[axes_of(places.shape)].append(places.flatten())
        self._shapes = [(len(members), *axes) for axes, members in groups.items()]
        self._order = torch.cat(list(chain.from_iterable(groups.values()))).to(self._flat.device)
        self._inverse_order = self._order.argsort()
        self._axes: list[tuple[int, int]] = []  # each that has a basis, as its group and its place in that shape
        for group, shape in enumerate(self._shapes):
            self._axes += [(group, axis) for axis in range(1, len(shape)) if shape[axis] <= _LONGEST_ROTATED]

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        if not self._state:
            self._state = self._first_state()
        state = self._state
        state["step"] += 1
        step = state["step"]
        gradient = gradient.index_select(0, self._order)
        self._add_to_covariances(gradient)

        # Adam's step, in the rotated bases.
        rotated = self._rotate(gradient, state["bases"])
        mean, square = state["moments"]
        mean.lerp_(rotated, 1 - MOMENTUM)
        square.mul_(MOMENTUM).addcmul_(rotated, rotated, value=1 - MOMENTUM)
        correction = 1 - MOMENTUM**step
        ratio = mean / square.sqrt().add_(1e-8 * math.sqrt(correction))
        update = self._rotate(ratio, [basis.mT for basis in state["bases"]]).index_select(0, self._inverse_order)
        self._flat.mul_(1 - learning_rate * self._weight_decay)
        self._flat.sub_(update, alpha=learning_rate / math.sqrt(correction))

        is_early_power_of_two = step < STEPS_PER_REFRESH and step.bit_count() == 1
        if step % STEPS_PER_REFRESH == 0 or is_early_power_of_two:
            old_bases = state["bases"]
            state["bases"] = self._refreshed(state["covariances"], old_bases)
            old_to_new = [old.mT @ new for old, new in zip(old_bases, state["bases"], strict=True)]
            mean.copy_(self._rotate(mean, old_to_new))

    def _add_to_covariances(self, gradient: Tensor) -> None:
        blocks = self._split(gradient)
        for (group, axis), covariance in zip(self._axes, self._state["covariances"], strict=True):
            rows = blocks[group].movedim(axis, -1).reshape(len(covariance), -1, covariance.shape[1])
            covariance.baddbmm_(rows.mT, rows, beta=MOMENTUM, alpha=1 - MOMENTUM)

    def _first_state(self) -> dict[str, Any]:
        flat = self._flat
        sizes = [(self._shapes[group][0], self._shapes[group][axis]) for group, axis in self._axes]
        return {
            "step": 0,
            "moments": [torch.zeros_like(flat), torch.zeros_like(flat)],
            "covariances": [flat.new_zeros(count, length, length) for count, length in sizes],
            "bases": [flat.new_ones(count, length).diag_embed() for count, length in sizes],
        }

    def _split(self, values: Tensor) -> list[Tensor]:
        parts = values.split_with_sizes([math.prod(shape) for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _rotate(self, values: Tensor, bases: Iterable[Tensor]) -> Tensor:
        """All tensors in these bases. Each product takes the first axis and leaves it last, which saves copies."""
        blocks, by_axis = self._split(values), dict(zip(self._axes, bases, strict=True))
        for group, shape in enumerate(self._shapes):
            for axis in range(1, len(shape)):
                block = blocks[group].reshape(shape[0], shape[axis], -1).mT
                blocks[group] = torch.bmm(block, by_axis[group, axis]) if (group, axis) in by_axis else block
        return torch.cat([block.reshape(-1) for block in blocks])

    def _refreshed(self, covariances: Sequence[Tensor], bases: Sequence[Tensor]) -> list[Tensor]:
        """The bases after one step of orthogonal iteration. Each rank takes some, and adds zeros for the others."""
        sizes = [basis.numel() for basis in bases]
        joined = self._flat.new_zeros(sum(sizes))
        for place in self._ranks.share(np.array([basis.numel() * basis.shape[1] for basis in bases])).tolist():
            damped = covariances[place].clone()
            diagonal = damped.diagonal(dim1=1, dim2=2)
            ramp = torch.linspace(1, 2, diagonal.shape[1], dtype=damped.dtype, device=damped.device)
            mean = diagonal.mean(1, keepdim=True).clamp(min=1e-30)
            diagonal.add_(DAMPING * mean * ramp)
            basis, triangle = torch.linalg.qr(damped / mean[:, None] @ bases[place])
            signs = triangle.diagonal(dim1=1, dim2=2).sign()[:, None]  # which rounding would otherwise choose
            joined.split(sizes)[place].copy_((basis * signs).reshape(-1))
        parts = self._ranks.sum(joined).split(sizes)
        return [part.view(basis.shape) for part, basis in zip(parts, bases, strict=True)]
