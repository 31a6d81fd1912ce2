"""Putting the trainer and the mixin together."""

import contextlib
from collections.abc import Iterator, Sequence

from hvdtrain.config.loading import ConfigSource, load_config
from hvdtrain.distributed.failures import failing_together
from hvdtrain.distributed.mixin import HorovodMixin
from hvdtrain.errors import ExplainedError, InputError
from hvdtrain.ranks import RankHooks
from hvdtrain.training.trainer import Outcome, Trainer


class HorovodTrainer(HorovodMixin, Trainer):
    pass


class HorovodRanks(HorovodMixin, RankHooks):
    """The ranks of a job that trains nothing."""


def train(config: ConfigSource, overrides: Sequence[str] = ()) -> Outcome:
    """Train or resume, alone or as one rank of a launcher. `config` is a YAML file's path, or a dict."""
    with failing_together():
        with before_ranks_meet():
            config = load_config(config, overrides)
        return HorovodTrainer(config).train()


@contextlib.contextmanager
def before_ranks_meet() -> Iterator[None]:
    """If the input is wrong, the ranks meet all the same, so that they can report it just once."""
    try:
        yield
    except InputError:
        with contextlib.suppress(ExplainedError):
            HorovodRanks().join_ranks("cpu", timeout=60)
        raise
