"""HorovodMixin on somebody else's trainer, against that trainer alone."""

import json
import os
import re
from collections import Counter

import numpy as np
import pytest

from tests import harness
from tests.programs.plain_trainer import BINS, SAMPLES, STEPS, PlainTrainer

RANKS = 3


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixin")
    harness.python_job(
        RANKS,
        "tests.programs.plain_trainer",
        folder,
        env={"HOROVOD_TIMELINE": str(folder / "timeline.json"), "OMP_NUM_THREADS": None},
    ).finish()
    return folder


@pytest.fixture
def results(output):
    return [json.loads((output / f"{rank}.json").read_text()) for rank in range(RANKS)]


def test_all_ranks_hold_rank_0s_state_and_no_step_was_taken(results):
    for part in ("model", "ema", "optimizer"):
        assert results[1]["before"][part] != results[0]["before"][part]
    assert all(result["broadcast"] == results[0]["before"] for result in results)


def test_unused_parameters_tiny_clipping_and_adamw_match_one_process(results):
    alone = PlainTrainer(seed=0)
    for step in range(STEPS):
        alone.backward(step, range(2 if step < 4 else 5))
        alone.update()
    for result in results:
        harness.assert_close(result["trained"], alone.state(), 1e-12)


def test_each_gradient_is_reduced_once_per_step(output):
    """As Horovod's own timeline saw it."""
    timeline = (output / "timeline.json").read_text()
    gradients = re.findall(r'"pid": (\d+), "args": \{"name": "allreduce\.hvdtrain\.gradients0\.\d+"', timeline)
    reductions = Counter(re.findall(r'"name": "ALLREDUCE", "ts": \d+, "pid": (\d+)', timeline))
    assert [reductions[tensor] for tensor in gradients] == [STEPS] * 6


def test_metrics_read_after_every_batch_and_twice_count_nothing_twice(results):
    samples, expected = SAMPLES.numpy(), np.zeros((5, 3))
    for place in set(BINS.tolist()):
        expected[place] = np.sqrt(np.square(samples[:, BINS.numpy() == place]).mean(axis=(0, 1)))
    for result in results:
        np.testing.assert_allclose(result["rms"], [expected, expected], atol=1e-12)


def test_local_ranks_divide_the_cores(results):
    assert all(result["threads"] <= max(1, len(os.sched_getaffinity(0)) // RANKS) for result in results)
    assert len({result["threads"] for result in results}) == 1
