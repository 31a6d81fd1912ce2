"""Copies of some rows that other processes own, and the way back for what is added to those copies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvdtrain.runtime.ranks import Ranks


@dataclass(frozen=True)
class Exchange(ABC):
    """Which rows this process lends to the others, and how many it borrows. A subclass carries them.

    All processes call `fetch` and `send_home` together. Each is the other's derivative, so they can be differentiated
    to any order.
    """

    owned: int  # the number of this process's rows
    lent: Tensor  # the indices of those that others copy
    borrowed: int

    @abstractmethod
    def to_borrowers(self, rows: Tensor) -> Tensor:
        """Give away a row for each of `lent`, and return the borrowed ones."""

    @abstractmethod
    def to_owners(self, copies: Tensor) -> Tensor:
        """Give back the borrowed rows, and return what arrives for each of `lent`."""

    def fetch(self, rows: Tensor) -> Tensor:
        """Lend this process's rows, and return its copies of the others' rows."""
        return _Exchanging.apply(rows, self, True)

    def send_home(self, copies: Tensor) -> Tensor:
        """Send copies to their owners, and return for each row of this process the sum of the others' copies of it."""
        return _Exchanging.apply(copies, self, False)


@dataclass(frozen=True)
class RankExchange(Exchange):
    """An exchange between the ranks of a job. `lent` is ordered by the rank that copies a row."""

    ranks: Ranks
    lent_counts: Sequence[int]  # for each rank
    borrowed_counts: Sequence[int]  # for each rank

    def to_borrowers(self, rows: Tensor) -> Tensor:
        return self.ranks.all_to_all(rows, self.lent_counts, self.borrowed_counts)

    def to_owners(self, copies: Tensor) -> Tensor:
        return self.ranks.all_to_all(copies, self.borrowed_counts, self.lent_counts)


class _Exchanging(torch.autograd.Function):
    """An exchange in either direction, as an operation of autograd."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: Exchange, fetching: bool) -> Tensor:
        ctx.exchange = exchange
        ctx.fetching = fetching
        lent = exchange.lent.to(rows.device)
        if fetching:
            return exchange.to_borrowers(rows.index_select(0, lent))
        returned = exchange.to_owners(rows)
        return rows.new_zeros(exchange.owned, *rows.shape[1:]).index_add_(0, lent, returned)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Exchanging.apply(gradient, ctx.exchange, not ctx.fetching), None, None
