"""A rank's share of each step: which frames of the global batch it takes, built into micro-batches."""

from collections.abc import Callable, Iterator

import numpy as np

from hvdtrain.data import plan
from hvdtrain.data.batches import Batch, built_ahead
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.padding import Size
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.targets import ENERGY
from hvdtrain.training.setup import Setup

Share = list[Batch]  # the micro-batches of one rank in one step; there may be none


class Shares:
    """Builds this rank's share of each step. The ranks need not talk, since each works out the same plan."""

    def __init__(
        self, setup: Setup, ranks: Ranks, total_steps: int, padded_size: Callable[[Graph], Size | None]
    ) -> None:
        self._total_steps = total_steps
        self._config, self._dataset, self._state = setup.config, setup.dataset, setup.state
        self._ranks = ranks
        self._padded_size = padded_size
        self._build = setup.state.recipe.batch_builder(ranks, setup.config.training.split_above)

    def rest_of_epoch(self) -> Iterator[Share]:
        """The shares of the steps that are left of the present epoch."""
        config, position = self._config, self._state.position
        batches = plan.global_batches(
            self._dataset.train, config.training.batch_size, config.seed, position.epoch, skip=position.batch
        )
        steps = enumerate(batches, start=position.step)
        if self._ranks.device.type == "cpu":  # a thread would only take the model's core
            return (self.of_step(*step) for step in steps)
        return built_ahead(lambda step: self.of_step(*step), steps, self._build.threads)

    def of_step(self, step: int, frames: FrameSet) -> Share:
        """This rank's share of a global batch, and of the frames that are replayed in that step."""
        groups = [(frames, self._loss_factors(frames, step, weight=1.0))]
        if self._dataset.replay:
            # Replayed frames have divisors of their own, so their size does not dilute the loss of the others.
            replayed = plan.replayed(self._dataset.replay, self._config.replay.batch_size, self._config.seed, step)
            groups.append((replayed, self._loss_factors(replayed, step, self._config.replay.weight)))

        share, to_deal = [], []
        for group, factors in groups:
            split_frames, others = self._build.set_aside_split(group)
            share += [self._build(frame, factors) for frame in split_frames]  # first, while the ranks are in step
            to_deal.append((others, factors))

        places = self._ranks.share(np.concatenate([plan.costs(group) for group, _ in to_deal]))
        for group, factors in to_deal:
            taken = group[places[places < len(group)]]
            for part in plan.micro_batches(taken, self._config.training.max_edges):
                share.append(self._build(part, factors, size_for=self._padded_size))
            places = places[places >= len(group)] - len(group)
        return share

    def _loss_factors(self, frames: FrameSet, step: int, weight: float) -> dict[str, float]:
        factors = {name: weight * factor for name, factor in self._state.loss.factors(frames).items()}
        factors[ENERGY.name] *= self._state.schedule.energy_fraction(step, self._total_steps)
        return factors
