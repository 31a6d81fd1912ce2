"""One rank's stretch of the flat weights, and putting the ranks' stretches together again."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.optim.blocks import Blocks, Stack
from hvdtrain.training.optim.weights import FlatWeights


class Shard:
    """The weights that this rank updates. It may have none, if there are more ranks than blocks."""

    def __init__(self, weights: FlatWeights, blocks: Blocks, ranks: Ranks) -> None:
        self.all_weights = weights
        self.stacks = blocks.stacks
        self._sizes_by_rank = blocks.sizes_by_rank
        self._ranks = ranks
        self.weights = self.part_of(weights.flat.detach())
        self._own_stacks = []
        start = 0
        for number, stack in enumerate(self.stacks):
            count = self.count(stack)
            if count and stack.block.axes:
                self._own_stacks.append((number, stack, start, count))
            start += count * stack.block.size

    def part_of(self, whole: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """A view of this rank's rows. `counts` are each rank's rows, and by default those of the flat weights."""
        counts = counts or self._sizes_by_rank
        start = sum(counts[: self._ranks.rank])
        return whole[start : start + counts[self._ranks.rank]]

    def joined(self, part: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """The reverse of `part_of`, as a copy. All ranks must ask for it."""
        counts = counts or self._sizes_by_rank
        whole = part.new_empty(sum(counts), *part.shape[1:])
        self.part_of(whole, counts).copy_(part)
        self._ranks.fill_in(whole, counts)
        return whole

    def publish(self) -> None:
        """Give the model on every rank the weights of all shards."""
        self._ranks.fill_in(self.all_weights.flat.detach(), self._sizes_by_rank)

    def count(self, stack: Stack) -> int:
        """How many of a stack's blocks are this rank's."""
        return stack.blocks_by_rank[self._ranks.rank]

    def by_stack(self, values: Tensor) -> Iterator[tuple[int, Stack, Tensor]]:
        """Yield each stack with axes in which this rank has blocks: its number, itself, and its part of `values`.

        `values` are like this rank's weights, and the part is a view of shape (blocks, *axes).
        """
        for number, stack, start, count in self._own_stacks:
            yield number, stack, values[start : start + count * stack.block.size].view(count, *stack.block.axes)

    def zeros(self) -> Tensor:
        return torch.zeros_like(self.weights)
