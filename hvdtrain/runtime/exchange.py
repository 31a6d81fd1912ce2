"""Copies of some rows that other processes own, and the way back for what is added to those copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvdtrain.runtime.ranks import Ranks


@dataclass(frozen=True)
class Exchange:
    """Both methods are collective, and each is the other's derivative, so they can be differentiated to any order."""

    ranks: Ranks
    owned: int
    lent: Tensor  # the rows of this process that others copy, by process
    lent_counts: Sequence[int]
    borrowed_counts: Sequence[int]

    @property
    def borrowed(self) -> int:
        return sum(self.borrowed_counts)

    def fetch(self, rows: Tensor) -> Tensor:
        """From this process's rows, the copies of the others'."""
        return _Exchanging.apply(rows, self, True)

    def send_home(self, copies: Tensor) -> Tensor:
        """For each row of this process, the sum of the others' copies of it."""
        return _Exchanging.apply(copies, self, False)


class _Exchanging(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange, fetching: bool) -> Tensor:
        ctx.exchange, ctx.fetching, lent = exchange, fetching, exchange.lent.to(rows.device)
        if fetching:
            return exchange.ranks.all_to_all(rows.index_select(0, lent), exchange.lent_counts)[0]
        returned, _ = exchange.ranks.all_to_all(rows, exchange.borrowed_counts)
        return rows.new_zeros(exchange.owned, *rows.shape[1:]).index_add_(0, lent, returned)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Exchanging.apply(gradient, ctx.exchange, not ctx.fetching), None, None
