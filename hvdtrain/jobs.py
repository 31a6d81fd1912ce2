"""Putting the trainer and the mixin together."""

import contextlib
from collections.abc import Sequence

from hvdtrain.config.loading import ConfigSource, load_config
from hvdtrain.config.schema import Config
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
        return HorovodTrainer(load_on_all_ranks(config, overrides)).train()


def load_on_all_ranks(source: ConfigSource, overrides: Sequence[str]) -> Config:
    try:
        return load_config(source, overrides)
    except InputError:
        with contextlib.suppress(ExplainedError):  # ranks that have met can report the error just once
            HorovodRanks().join_ranks("cpu", timeout=60)
        raise
