"""One optimizer step on one global batch."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.config.schema import Config
from hvdtrain.data import plan
from hvdtrain.data.batches import Batch, BatchBuilder
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.distributed.batchnorm import batch_norm_layers
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.geometry.padding import Size
from hvdtrain.models.cuda_graphs import Replays
from hvdtrain.models.splitting import predict_batch
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.precision import full_float32
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.state import TrainingState

log = logging.getLogger(__name__)

_MOST_SKIPPED_IN_A_ROW = 10
_MOST_FRAMES_NAMED = 10


class StepResult(NamedTuple):
    flags: list[float]  # summed over the ranks
    skipped: bool


class Stepper:
    def __init__(
        self, config: Config, state: TrainingState, build: BatchBuilder, ranks: Ranks, total_steps: int
    ) -> None:
        self._config, self._state, self._build, self._ranks = config, state, build, ranks
        self._total_steps = total_steps
        self._replays = Replays(state.model)
        self._running_statistics = [b for layer in batch_norm_layers(state.model).values() for b in layer.buffers()]

    def prepare(self, frames: FrameSet, replayed: FrameSet | None = None) -> list[Batch]:
        """This process's micro-batches of the global batch. There may be none.

        `replayed` frames have divisors of their own, so their size does not dilute the loss of the others.
        """
        groups, batches = [], []
        for group, weight in [(frames, 1.0), *([(replayed, self._config.replay.weight)] if replayed else [])]:
            factors = {name: weight * factor for name, factor in self._state.loss.factors(group).items()}
            split, rest = self._build.set_aside_split(group)
            batches += [self._build(frame, factors) for frame in split]  # first, while the ranks are still in step
            groups.append((rest, factors))
        own = self._ranks.share(np.concatenate([plan.costs(group) for group, _ in groups]))
        for group, factors in groups:
            parts = plan.micro_batches(group[own[own < len(group)]], self._config.training.max_edges)
            batches += [self._build(part, factors, size_for=self._replays.size_for) for part in parts]
            own = own[own >= len(group)] - len(group)
        return batches

    def learning_rate(self, step: int) -> float:
        highest, second_stage_step = self._config.optimizer.lr, self._state.position.second_stage_step
        if second_stage_step is not None:
            highest = self._config.second_stage.lr or highest / 10
        return highest * self._state.schedule.fraction(step, self._total_steps, second_stage_step)

    @full_float32()
    def step(
        self,
        batches: Sequence[Batch],
        flags: Callable[[], Sequence[float]],
        meanwhile: Callable[[], object] | None = None,
    ) -> StepResult:
        """`flags` is read as late as possible, and travels with the gradients. `meanwhile` fills the wait for them."""
        state = self._state
        state.stopwatch.lap("data")
        statistics = [buffer.clone() for buffer in self._running_statistics]
        gradient, errors = self._gradient(batches)
        own_norm = torch.linalg.vector_norm(gradient)  # shows later whether a NaN came from this rank
        if gradient.is_cuda:  # the collective waits for the gradient anyway, and this books the time where it belongs
            torch.cuda.current_stream().synchronize()
        state.stopwatch.lap("compute")
        gradient, sums = self._ranks.sum_gradient(gradient, flags(), meanwhile)
        state.stopwatch.lap("waiting")

        # The step's only transfer to the host, made while the device is idle.
        results = torch.cat([torch.linalg.vector_norm(gradient)[None], *errors]).cpu().numpy()
        _, *host_errors, _ = np.split(results, np.cumsum([1, *map(len, errors)]))
        norm = float(results[0])
        if skipped := not math.isfinite(norm):
            for buffer, before in zip(self._running_statistics, statistics, strict=True):
                buffer.copy_(before)
            self._skip(batches, host_errors, own_norm)
        else:
            state.update.apply(gradient, norm, self.learning_rate(state.position.step))
            state.position.skipped_in_a_row = 0
            for batch, error in zip(batches, host_errors, strict=True):
                if batch.counts_here:
                    state.metrics.add(error, batch)
        state.position.step += 1
        state.position.batch += 1
        state.stopwatch.lap("update")
        return StepResult(sums, skipped)

    @torch.enable_grad()  # under a caller's no_grad, every gradient would silently be zero
    def _gradient(self, batches: Sequence[Batch]) -> tuple[Tensor, list[Tensor]]:
        state = self._state

        def differentiate(batch: Batch) -> dict[str, Tensor]:
            errors = prediction_errors(predict_batch(state.model, batch, training_frames=True), batch)
            values = errors.detach()
            return {"gradient": state.weights.gradient(errors, state.loss.slopes(values, batch)), "errors": values}

        gradient, errors = None, []
        for batch in batches:
            key = (Size.of(batch.graph), *batch.targets, state.loss) if batch.is_padded else None
            results = self._replays.call(differentiate, batch, key)
            gradient = results["gradient"] if gradient is None else gradient.add_(results["gradient"])
            errors.append(batch.without_padding(results["errors"]))
        return torch.zeros_like(state.weights.flat) if gradient is None else gradient, errors

    def _skip(self, batches: Sequence[Batch], errors: Sequence[np.ndarray], own_norm: Tensor) -> None:
        position = self._state.position
        own = [] if own_norm.isfinite() else [n for pair in zip(batches, errors, strict=True) for n in _suspects(*pair)]
        names = list(dict.fromkeys(name for part in self._ranks.gather(own[:_MOST_FRAMES_NAMED]) for name in part))
        where = "; ".join(names[:_MOST_FRAMES_NAMED]) or "the sum over the batch"
        log.warning("Step %d is skipped: the gradient is NaN or infinite in %s.", position.step + 1, where)
        position.skipped_in_a_row += 1
        if position.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self._total_steps):
            raise ExplainedError(
                f"The gradient was NaN or infinite in {position.skipped_in_a_row} steps in a row, last in "
                f"{where}. The last good checkpoint is intact. Check those frames, or start a new run with a "
                "lower optimizer.lr or with training.clip_norm."
            )


def _suspects(batch: Batch, errors: np.ndarray) -> list[str]:
    """The frames whose prediction is not finite, or all of them if only the backward pass failed."""
    bad = np.unique(batch.frame_index[~np.isfinite(errors)])
    return [batch.frames.store.locate(row) for row in batch.frames.rows[bad if len(bad) else slice(None)]]
