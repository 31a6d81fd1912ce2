"""Measuring the errors of a run's model on validation or test frames."""

import time
from typing import Any

from hvdtrain.data import plan
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.evaluation.parity import ParitySample
from hvdtrain.evaluation.predicting import edges_per_batch, predict
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.setup import Setup
from hvdtrain.training.stopping import StopRequests, interrupt_if_any


class Scorer:
    """Predicts frames with the model's present weights, on all ranks together, and sums up the errors."""

    def __init__(self, setup: Setup, ranks: Ranks, stops: StopRequests) -> None:
        self._state = setup.state
        self._ranks = ranks
        self._stops = stops
        self._build = setup.state.recipe.batch_builder(ranks, setup.config.training.split_above)
        self._edges_per_batch = edges_per_batch(ranks.device, setup.config.training.max_edges)

    def record(
        self,
        frames: FrameSet,
        split: str,
        epoch: int,
        metrics: Metrics | None = None,
        sample: ParitySample | None = None,
    ) -> dict[str, Any]:
        """The frames' line of metrics.jsonl. A caller that wants more detail gives the `metrics` and a `sample`."""
        started = time.perf_counter()
        metrics = metrics or Metrics(self._state.recipe, self._state.loss)
        split_frames, others = self._build.set_aside_split(frames)
        for frame in split_frames:
            self._add_errors([frame], metrics, sample)
        share = others[self._ranks.share(plan.costs(others))]
        self._add_errors(list(plan.micro_batches(share, self._edges_per_batch)), metrics, sample)
        seconds = time.perf_counter() - started
        heading = {"epoch": epoch, "step": self._state.position.step, "split": split, "seconds": seconds}
        return heading | metrics.record(self._ranks)

    def _add_errors(self, batches: list[FrameSet], metrics: Metrics, sample: ParitySample | None) -> None:
        for batch, prediction in predict(self._state.model, batches, self._build):
            errors = prediction_errors(prediction, batch).cpu().numpy()
            metrics.add(errors, batch)
            if sample is not None:
                sample.add(errors, batch)
            if self._stops.urgent_reason():  # a long validation must not use up the grace period
                break
        interrupt_if_any(self._ranks.gather(self._stops.urgent_reason(), time_limit=True))
