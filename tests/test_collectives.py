"""The collectives that skip Horovod's negotiation, those that stand in for them, and their time limit on a GPU."""

import queue
from types import SimpleNamespace

import pytest

from hvdtrain.distributed import gpu_watch
from tests import harness


@pytest.mark.parametrize("ranks", [3, pytest.param(6, marks=pytest.mark.full)])
def test_direct_collectives_equal_numpy(ranks):
    job = harness.python_job(ranks, "tests.programs.collectives").finish()
    assert job.stdout.count("all agree") == ranks
    assert "lacks hvdtrain's patches" not in job.stderr


@pytest.mark.full
def test_a_horovod_without_the_patches_is_announced_and_gives_the_same():
    job = harness.python_job(2, "tests.programs.collectives", "unpatched").finish()
    assert job.stdout.count("all agree") == 2
    assert "lacks hvdtrain's patches" in job.stderr


@pytest.mark.parametrize(("job_has_ended", "timeout", "timed_out"), [(False, 0.05, True), (True, 1000, False)])
def test_a_queued_collective_that_never_ends_is_given_up(monkeypatch, job_has_ended, timeout, timed_out):
    monkeypatch.setattr(gpu_watch, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(gpu_watch, "_SECONDS_AFTER_THE_END", 0.05)
    verdicts = queue.Queue()
    watch = gpu_watch.GpuWatch(lambda: job_has_ended, verdicts.put)
    watch.expect(SimpleNamespace(query=lambda: True), timeout)
    with pytest.raises(queue.Empty):
        verdicts.get(timeout=0.2)
    watch.expect(SimpleNamespace(query=lambda: False), timeout)
    assert verdicts.get(timeout=60) is timed_out
