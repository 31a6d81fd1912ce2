"""HorovodMixin on somebody else's trainer, against that trainer alone."""

import json
import os
import re
import sys
from collections import Counter

import numpy as np
import pytest

import hvdtrain
from tests import harness
from tests.programs import careless_loops
from tests.programs.plain_trainer import BINS, SAMPLES, STEPS, PlainTrainer

RANKS = 3


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixin")
    harness.python_job(
        RANKS,
        "tests.programs.plain_trainer",
        folder,
        env={
            "HOROVOD_TIMELINE": str(folder / "timeline.json"),
            "OMP_NUM_THREADS": None,
            "HOROVOD_ENABLE_ASYNC_COMPLETION": "1",
        },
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


@pytest.mark.parametrize("name", careless_loops.RIGHT)
def test_any_order_of_passes_sums_and_steps_matches_one_process_without_a_warning(results, name):
    alone = careless_loops.run(hvdtrain.HorovodMixin(), careless_loops.RIGHT[name])
    for result in results:
        harness.assert_close(result["loops"][name], alone, 1e-12)
        assert result["warnings"] == []


@pytest.mark.parametrize("name", careless_loops.WRONG)
def test_a_loop_that_would_silently_learn_something_else_is_refused_on_every_rank(results, name):
    for result in results:
        assert ("before you clip" if "clip" in name else "BalancedBatchSampler") in result["loops"][name]["refusal"]


def test_parameters_may_be_transposed_frozen_and_converted_after_distribute(results):
    alone = careless_loops.step_after_changes(hvdtrain.HorovodMixin())
    for result in results:
        harness.assert_close(result["changed parameters"], alone, 1e-12)


def test_samplers_with_different_plans_are_refused(results):
    for result in results:
        assert "seed is 0 on ranks 0, 1, but 1 on rank 2" in result["other seeds"]


def test_a_step_on_a_share_of_the_batch_without_distribute_is_refused(results):
    assert "would learn from its own share of the data alone" in results[0]["undistributed"]


def test_steps_without_distribute_get_one_warning(results):
    (warning,) = (warning for result in results for warning in result["bare"])
    assert "each of the 3 ranks trains a model of its own" in warning


def test_gather_acts_alike_alone_and_on_several_ranks(results):
    alone = careless_loops.gathered(hvdtrain.HorovodMixin())
    assert alone[0] == "{'1': [2, 3]}" and ".tolist()" in alone[1]
    assert all(result["gathered"] == alone for result in results)


def test_what_horovod_and_nccl_say_of_a_failure_is_kept(results):
    horovods, nccls = results[1]["errors"]
    assert "Mismatched ALLREDUCE tensor shapes" in horovods
    assert "ncclCommInitRank failed: unhandled system error" in nccls and "Another rank has failed" not in nccls


def test_nccl_gets_an_exact_interface_and_completes_before_it_says_so(results):
    assert results[0]["environment"] == ["=lo", None]


@pytest.mark.full
def test_torchruns_default_of_one_thread_gives_way_to_a_share_of_the_cores():
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = harness.Job(None, "torchrun", *options, "-m", "tests.programs.many_cores", env={"OMP_NUM_THREADS": None})
    assert job.finish().stdout.count("threads 4, NCCL on =lo") == 2
    assert job.stderr.count("No optimizer was passed to distribute()") == 1  # at the end of a run of one step


@pytest.mark.full
def test_one_thread_that_the_user_gave_torchrun_stays():
    code = "from hvdtrain.distributed.threads import *; use_threads(2); print(torch.get_num_threads())"
    launcher = f'TORCHELASTIC_RUN_ID=1 "$0" -c "{code}"; exit $?'
    assert (
        harness.Job(None, "sh", "-c", launcher, sys.executable, env={"OMP_NUM_THREADS": "1"}).finish().stdout == "1\n"
    )


def test_local_ranks_divide_the_cores(results):
    assert all(result["threads"] <= max(1, len(os.sched_getaffinity(0)) // RANKS) for result in results)
    assert len({result["threads"] for result in results}) == 1
