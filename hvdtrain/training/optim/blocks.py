"""Cutting a model's tensors into blocks, and dealing the blocks out to the ranks.

An optimizer treats each block on its own, and the blocks depend only on the model. So the result is the same whichever
rank updates a block. The flat weights hold the blocks end to end, and each rank owns one stretch of them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

Axes = tuple[int, ...]  # the lengths along which an optimizer mixes a block's entries; none if it treats each alone

_LOOSE_ENTRIES = 4096  # in a block without axes
# Costs are in multiplications for each entry. They come from a fit to SOAP's times on a CPU.
_COST_OF_AN_ENTRY = 40
_COST_OF_A_STACK = 250_000  # for each axis


class Block(NamedTuple):
    """Some consecutive entries of one tensor."""

    size: int
    axes: Axes


class Stack(NamedTuple):
    """Consecutive blocks that are alike, so that one product serves them all."""

    block: Block
    blocks_by_rank: list[int]


def in_stacking_order(axes_by_name: Mapping[str, Axes]) -> list[str]:
    """The tensors' names, with equal axes side by side. Checkpoints depend on this order, so it must never change."""
    names_by_axes = defaultdict(list)
    for name in sorted(axes_by_name):
        names_by_axes[axes_by_name[name]].append(name)
    return [name for names in names_by_axes.values() for name in names]


def cut(size: int, axes: Axes, largest: int) -> list[Block]:
    """The blocks of a tensor. One with axes is cut along the first, into as few as have about `largest` entries."""
    if not axes:
        return [Block(min(_LOOSE_ENTRIES, size - start), ()) for start in range(0, size, _LOOSE_ENTRIES)]
    rows, *other_axes = axes
    row_size = math.prod(other_axes)
    block_count = min(rows, math.ceil(size / largest))
    heights = [len(part) for part in np.array_split(range(rows), block_count)]
    return [Block(height * row_size, (height, *other_axes)) for height in heights]


class Blocks:
    """All blocks of the flat weights, and which of them each rank owns."""

    def __init__(self, blocks: Sequence[Block], rank_count: int, cost_of_axis: Callable[[int], float]) -> None:
        """`cost_of_axis` gives the multiplications for an axis of some length that do not grow with the others."""
        runs = [(block, len(list(alike))) for block, alike in groupby(blocks)]
        costs = []
        for block, count in runs:
            cost = block.size * (_COST_OF_AN_ENTRY + sum(block.axes)) + sum(map(cost_of_axis, block.axes))
            costs += [cost + _COST_OF_A_STACK * len(block.axes) / count] * count
        middles = np.cumsum(costs) - np.array(costs) / 2
        owners = (middles * rank_count / sum(costs)).astype(int)

        sizes = [block.size for block in blocks]
        self.sizes_by_rank: list[int] = np.bincount(owners, sizes, rank_count).astype(int).tolist()
        owners_by_run = np.split(owners, np.cumsum([count for _, count in runs])[:-1])
        self.stacks = [
            Stack(block, np.bincount(run_owners, minlength=rank_count).tolist())
            for (block, _), run_owners in zip(runs, owners_by_run, strict=True)
        ]
