"""Measuring the errors of a run's model on validation or test frames."""

import time
from functools import partial
from typing import Any

import torch

from hvdtrain.data import plan
from hvdtrain.data.batches import Batch, built_ahead
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.evaluation.loss import prediction_errors
from hvdtrain.evaluation.memory import explained_memory
from hvdtrain.evaluation.metrics import Metrics
from hvdtrain.evaluation.parity import ParitySample
from hvdtrain.evaluation.predicting import edges_per_batch
from hvdtrain.geometry.padding import Size
from hvdtrain.models.cuda_graphs import CudaGraphs
from hvdtrain.models.splitting import predict_batch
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
        self._cuda_graphs = CudaGraphs(setup.state.model)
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
        self._state.model.eval()
        build = partial(self._build, size_for=self._cuda_graphs.size_for)
        for batch in built_ahead(build, batches, self._build.threads):
            graph_key = (Size.of(batch.graph), *batch.targets) if batch.is_padded else None
            with explained_memory([batch.frames], self._ranks.device):
                padded_errors = self._cuda_graphs.call(self._errors, batch, graph_key)["errors"]
            errors = batch.without_padding(padded_errors).cpu().numpy()
            if batch.counts_here:
                metrics.add(errors, batch)
                if sample is not None:
                    sample.add(errors, batch)
            if self._stops.urgent_reason():  # a long validation must not use up the grace period
                break
        interrupt_if_any(self._ranks.gather(self._stops.urgent_reason(), time_limit=True))

    @torch.no_grad()
    def _errors(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {"errors": prediction_errors(predict_batch(self._state.model, batch), batch)}
