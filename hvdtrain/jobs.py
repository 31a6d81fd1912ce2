"""Putting a run together: its config, its ranks, and what is shown of it."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from hvdtrain.config.loading import ConfigSource, load_config
from hvdtrain.config.schema import Config
from hvdtrain.config.values import seconds
from hvdtrain.distributed.devices import DeviceChoice
from hvdtrain.distributed.engine import DEFAULT_TIMEOUT
from hvdtrain.distributed.failures import failing_together
from hvdtrain.distributed.horovod_ranks import join_ranks, single_process
from hvdtrain.distributed.mixin.horovod_mixin import HorovodMixin, RankMethods
from hvdtrain.reporting.console import start_logging
from hvdtrain.reporting.loggers import Loggers
from hvdtrain.reporting.training_log import TrainingLog
from hvdtrain.runtime.errors import ExplainedError, InputError
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.agreement import agreed_config
from hvdtrain.training.run import Outcome, Run


class Trainer(RankMethods):
    """Trains on one process. With HorovodMixin before it, on many, with the same result."""

    def __init__(self, config: ConfigSource) -> None:
        start_logging()
        self.config = load_config(config)
        cluster = self.config.cluster
        self.device = self.join_ranks(self.config.device, seconds(cluster.timeout), cluster.interface)

    def join_ranks(
        self, device: DeviceChoice = "auto", timeout: float = DEFAULT_TIMEOUT, interface: str | None = None
    ) -> torch.device:
        """Claim the device and work alone. HorovodMixin replaces this with a method that meets the other ranks."""
        return self._use_ranks(single_process(device))

    def train(self) -> Outcome:
        """Train, or resume, until the run is finished or is asked to stop."""
        self.config = agreed_config(self.config, self._job_ranks)
        observers = [TrainingLog(), Loggers()] if self.is_writer else []
        run = Run(self.config, self._job_ranks, observers)
        try:
            return run.train()
        finally:
            self.config = run.config


class HorovodTrainer(HorovodMixin, Trainer):
    """The trainer that `train` uses. It works alone or as one rank of a launcher."""


def train(config: ConfigSource, overrides: Sequence[str] = ()) -> Outcome:
    """Train or resume, alone or as one rank of a launcher. `config` is a YAML file's path, or a dict."""
    with failing_together():
        with before_ranks_meet():
            config = load_config(config, overrides)
        return HorovodTrainer(config).train()


def ranks_for(config: Config, device: DeviceChoice) -> Ranks:
    """Meet the other ranks with the config's cluster settings, for a job that trains nothing."""
    return join_ranks(device, seconds(config.cluster.timeout), config.cluster.interface)


@contextlib.contextmanager
def before_ranks_meet() -> Iterator[None]:
    """Let the ranks meet even if this block finds their input wrong, so that they can report it just once."""
    try:
        yield
    except InputError:
        with contextlib.suppress(ExplainedError):
            join_ranks("cpu", timeout=60)
        raise
