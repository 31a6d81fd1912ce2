"""Copies of some rows that other processes own, and the way back for what is added to those copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvdtrain.runtime.ranks import Ranks


@dataclass(frozen=True)
class Exchange:
    """Which rows this process lends to the others, and how many it borrows from each.

    All processes call `fetch` and `send_home` together. Each is the other's derivative, so they can be differentiated
    to any order.
    """

    ranks: Ranks
    owned: int  # the number of this process's rows
    lent: Tensor  # the indices of those that others copy, ordered by the process that copies them
    lent_counts: Sequence[int]  # for each process
    borrowed_counts: Sequence[int]  # for each process

    @property
    def borrowed(self) -> int:
        return sum(self.borrowed_counts)

    def fetch(self, rows: Tensor) -> Tensor:
        """Lend this process's rows, and return its copies of the others' rows."""
        return _Exchanging.apply(rows, self, True)

    def send_home(self, copies: Tensor) -> Tensor:
        """Send copies to their owners, and return for each row of this process the sum of the others' copies of it."""
        return _Exchanging.apply(copies, self, False)


class _Exchanging(torch.autograd.Function):
    """An exchange in either direction, as an operation of autograd."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange, fetching: bool) -> Tensor:
        ctx.exchange = exchange
        ctx.fetching = fetching
        lent = exchange.lent.to(rows.device)
        if fetching:
            return exchange.ranks.all_to_all(rows.index_select(0, lent), exchange.lent_counts, exchange.borrowed_counts)
        returned = exchange.ranks.all_to_all(rows, exchange.borrowed_counts, exchange.lent_counts)
        return rows.new_zeros(exchange.owned, *rows.shape[1:]).index_add_(0, lent, returned)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Exchanging.apply(gradient, ctx.exchange, not ctx.fetching), None, None
