"""A Lightning strategy that gives the result of one process on any number of ranks.

`strategy` is what Lightning calls. `steps` runs a module's step on this rank's share of a batch, `logged_values` and
`metrics` merge what it reports, and `trial` checks the outcome against the whole batch. `adapters` says where to
gather.
"""

from hvdtrain.lightning.strategy import HorovodStrategy

__all__ = ["HorovodStrategy"]
