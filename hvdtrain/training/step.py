"""Optimizer steps, each on one global batch."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hvdtrain.data.batches import Batch
from hvdtrain.distributed.batchnorm import batch_norm_layers
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.evaluation.memory import explained_memory
from hvdtrain.geometry.padding import Size
from hvdtrain.models.cuda_graphs import CudaGraphs
from hvdtrain.models.splitting import predict_batch
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.precision import full_float32
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.setup import Setup
from hvdtrain.training.shares import Shares

log = logging.getLogger(__name__)

Flags = Callable[[], Sequence[float]]  # gives the numbers that travel with a rank's gradient

_MOST_SKIPPED_IN_A_ROW = 10
_MOST_FRAMES_NAMED = 10
_NOISIEST_LOSS = 0.004  # of the forces' mean square; about where the validation loss of a hot metal ends


class StepResult(NamedTuple):
    flags: list[float]  # summed over the ranks
    skipped: bool  # whether the gradient was not finite, so that the weights stayed as they were


class Stepper:
    """Takes a run's steps. In each, every rank differentiates its share of the batch, and the gradients are added."""

    def __init__(self, setup: Setup, ranks: Ranks, total_steps: int) -> None:
        self._config, self._state = setup.config, setup.state
        self._ranks = ranks
        self._total_steps = total_steps
        scale = max(head.scale for head in setup.dataset.statistics.heads.values())
        self._noisiest_loss = _NOISIEST_LOSS * scale**2
        self._cuda_graphs = CudaGraphs(setup.state.model)
        self._shares = Shares(setup, ranks, total_steps, self._cuda_graphs.size_for)
        layers = batch_norm_layers(setup.state.model).values()
        self._running_statistics = [buffer for layer in layers for buffer in layer.buffers()]

    def rest_of_epoch(self, flags: Flags) -> Iterator[StepResult]:
        """Take the steps that are left of the present epoch, one for each result that is asked for."""
        self._state.model.train()
        self._state.stopwatch.restart()
        for batches in self._shares.rest_of_epoch():
            with explained_memory([batch.frames for batch in batches], self._ranks.device):
                result = self.step(batches, flags)
            yield result

    def learning_rate(self, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        second_stage_step = self._state.position.second_stage_step
        highest = self._config.optimizer.lr
        if second_stage_step is not None:
            highest = self._config.second_stage.lr or highest / 10
        return highest * self._state.schedule.fraction(step, self._total_steps, second_stage_step)

    def _penalty(self) -> float:
        """What half a squared weight adds to the loss.

        As in Bayesian ridge regression, it follows the errors on new frames, so it is high for noisy data and low for
        precise ones. The first epochs' errors are far too large for that, and would do lasting harm.
        """
        best_loss = self._state.position.best_loss
        loss = self._noisiest_loss if best_loss is None else min(best_loss, self._noisiest_loss)
        return self._config.optimizer.ridge * loss

    @full_float32()
    def step(self, batches: Sequence[Batch], flags: Flags) -> StepResult:
        """Take one step on this rank's micro-batches. The host waits for a GPU only once, between sum and update."""
        state = self._state
        state.stopwatch.lap("data")
        statistics_before = [buffer.clone() for buffer in self._running_statistics]
        local_gradient, errors = self._gradient(batches)
        state.stopwatch.lap("compute")
        gradient, flag_sums = self._ranks.sum_gradient(local_gradient, flags())
        state.stopwatch.lap("waiting")

        (norm,), host_flags, *host_errors = _on_host([torch.linalg.vector_norm(gradient)[None], flag_sums, *errors])
        state.stopwatch.lap("compute" if gradient.is_cuda else "update")  # a GPU has only now done its work
        skipped = not math.isfinite(norm)
        if skipped:
            for buffer, before in zip(self._running_statistics, statistics_before, strict=True):
                buffer.copy_(before)
            self._note_skipped(
                batches, host_errors, is_to_blame=not torch.linalg.vector_norm(local_gradient).isfinite()
            )
        else:
            state.update.apply(gradient, float(norm), self.learning_rate(state.position.step), self._penalty())
            state.position.skipped_in_a_row = 0
            for batch, batch_errors in zip(batches, host_errors, strict=True):
                if batch.counts_here:
                    state.metrics.add(batch_errors, batch)
        state.position.step += 1
        state.position.batch += 1
        state.stopwatch.lap("update")
        return StepResult(host_flags.tolist(), skipped)

    @torch.enable_grad()  # under a caller's no_grad, every gradient would silently be zero
    def _gradient(self, batches: Sequence[Batch]) -> tuple[Tensor, list[Tensor]]:
        """The flat gradient of this rank's part of the loss, and the errors of each micro-batch."""
        gradient, errors = None, []
        for batch in batches:
            graph_key = (Size.of(batch.graph), *batch.targets, self._state.loss) if batch.is_padded else None
            results = self._cuda_graphs.call(self._differentiate, batch, graph_key)
            gradient = results["gradient"] if gradient is None else gradient.add_(results["gradient"])
            errors.append(batch.without_padding(results["errors"]))
        if gradient is None:  # this rank's share is empty
            gradient = torch.zeros_like(self._state.weights.flat)
        return gradient, errors

    def _differentiate(self, batch: Batch) -> dict[str, Tensor]:
        state = self._state
        errors = prediction_errors(predict_batch(state.model, batch, training_frames=True), batch)
        slopes = state.loss.slopes(errors.detach(), batch)
        return {"gradient": state.weights.gradient(errors, slopes), "errors": errors.detach()}

    def _note_skipped(self, batches: Sequence[Batch], errors: Sequence[np.ndarray], is_to_blame: bool) -> None:
        """Name the frames that spoilt a step's gradient, and end the run if too many steps in a row were spoilt."""
        position = self._state.position
        suspects = []
        if is_to_blame:
            for batch, batch_errors in zip(batches, errors, strict=True):
                suspects += _suspects(batch, batch_errors)
        by_rank = self._ranks.gather(suspects[:_MOST_FRAMES_NAMED])
        names = list(dict.fromkeys(name for of_rank in by_rank for name in of_rank))
        where = "; ".join(names[:_MOST_FRAMES_NAMED]) or "the sum over the batch"
        log.warning("Step %d is skipped: the gradient is NaN or infinite in %s.", position.step + 1, where)
        position.skipped_in_a_row += 1
        if position.skipped_in_a_row >= min(_MOST_SKIPPED_IN_A_ROW, self._total_steps):
            raise ExplainedError(
                f"The gradient was NaN or infinite in {position.skipped_in_a_row} steps in a row, last in "
                f"{where}. The last good checkpoint is intact. Check those frames, or start a new run with a "
                "lower optimizer.lr or with training.clip_norm."
            )


def _on_host(vectors: Sequence[Tensor]) -> list[np.ndarray]:
    """A step's results, brought from the device in a single transfer."""
    joined = torch.cat(list(vectors)).cpu()
    return [part.numpy() for part in joined.split([len(vector) for vector in vectors])]


def _suspects(batch: Batch, errors: np.ndarray) -> list[str]:
    """The names of the frames whose prediction is not finite, or of all frames if only the backward pass failed."""
    spoilt = np.unique(batch.frame_index[~np.isfinite(errors)])
    rows = batch.frames.rows[spoilt] if len(spoilt) else batch.frames.rows
    return [batch.frames.store.locate(row) for row in rows]
