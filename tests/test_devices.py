"""Device choice and placement. Fake tensors have CUDA devices, and raise on a mismatch, without a GPU."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.distributed import devices, runstats, threads
from hvdtrain.distributed.engine import Engine, import_horovod
from tests import harness, samples
from tests.programs.pretend_gpus import pretend_gpus


def states_on(*names):
    return [
        (torch.ones(bins, 2, device=name), torch.ones(bins, 2, dtype=torch.int64, device=name))
        for bins, name in enumerate(names, start=1)
    ]


@pytest.mark.parametrize("local", ["cuda:0", "cuda:1"])
def test_states_from_other_gpus_are_merged_on_the_local_one(local):
    with FakeTensorMode():
        means, counts = runstats.merge_states(states_on("cuda:0", "cuda:1", "cpu"), torch.device(local))
    assert (str(means.device), str(counts.device), means.shape) == (local, local, (3, 2))


def test_without_the_explicit_move_that_merge_fails():
    class Immovable:
        def __init__(self, tensor):
            self.to = lambda device: tensor

    with FakeTensorMode(), pytest.raises(RuntimeError, match=r"cuda:0.*cuda:1|cuda:1.*cuda:0"):
        states = [tuple(map(Immovable, state)) for state in states_on("cuda:0", "cuda:1")]
        runstats.merge_states(states, torch.device("cuda:1"))


@pytest.mark.parametrize(
    ("choice", "local_rank", "local_size", "visible", "expected"),
    [
        ("auto", 3, 4, 1, 0),  # each task sees only its own GPU
        ("auto", 3, 4, 4, 3),
        ("cuda", 1, 2, 8, 1),
        ([5, 2], 1, 2, 8, 2),
        ("auto", 1, 2, 0, None),
        ("cpu", 1, 2, 8, None),
    ],
)
def test_gpu_choice(choice, local_rank, local_size, visible, expected):
    assert devices.choose_gpu(choice, local_rank, local_size, visible) == expected


@pytest.mark.parametrize(
    ("choice", "visible", "message"),
    [
        ("auto", 2, "4 ranks on this node would share 2 GPUs"),
        ([0, 1], 8, "4 ranks on this node would share 2 GPUs"),
        ([0, 1, 2, 9], 8, "lists GPU 9"),
        ("cuda", 0, "sees no GPU"),
    ],
)
def test_impossible_gpu_choice(choice, visible, message):
    with pytest.raises(InputError, match=message):
        devices.choose_gpu(choice, 0, 4, visible)


def test_ranks_that_each_see_the_same_single_gpu_are_refused():
    devices.refuse_shared_gpus(["a", "b"])
    devices.refuse_shared_gpus([None, None])
    with pytest.raises(InputError, match=r"Ranks 0 and 2 .* more ranks than GPUs"):
        devices.refuse_shared_gpus(["a", "b", "a"])
    with pytest.raises(InputError, match="Rank 1 sees no GPU"):
        devices.refuse_shared_gpus(["a", None])


def test_threads_are_divided_only_between_ranks_that_share_cores():
    assert threads.thread_share(range(16), [range(16)] * 4) == 4
    assert threads.thread_share(range(4), [range(4), range(4, 8)]) == 4
    assert threads.thread_share(range(2), [range(2)] * 4) == 1


@pytest.mark.parametrize(("gpu", "sent_from"), [(None, "cpu"), ("cuda:1", "cuda:1"), ("cuda:0", "cpu")])
def test_a_tensor_stays_on_its_gpu_only_if_the_collectives_run_there(gpu, sent_from):
    engine = SimpleNamespace(gpu=gpu and torch.device(gpu))
    with FakeTensorMode():
        assert str(Engine.for_sending(engine, torch.ones(3, device="cuda:1")).device) == sent_from


@pytest.fixture(scope="module")
def two_gpus(sample_data, tmp_path_factory):
    """Real ranks and a whole run, on GPUs that are pretended. It ends with a gradient that never comes."""
    folder = tmp_path_factory.mktemp("two_gpus")
    return harness.python_job(2, "tests.programs.on_own_gpu", sample_data, folder).finish(1, timeout=200), folder


def test_gradients_that_must_go_through_the_host_are_announced(two_gpus):
    assert ("through host memory" in two_gpus[0].stderr) == (not import_horovod().nccl_built())


def test_the_timeout_bounds_the_wait_for_a_gradient(two_gpus):
    assert "Rank 0 waited 1 s for the other ranks" in two_gpus[0].stderr


def test_every_ranks_reason_for_plain_torch_is_logged(two_gpus):
    job, _ = two_gpus
    assert job.stderr.count("GPU 0 is only pretended") == job.stderr.count("GPU 1 is only pretended") == 2  # two starts
    assert "On rank 1, the fused" in job.stderr and "Kernels: plain torch. " in job.stdout
    assert "distribute()" not in job.stderr and "before you clip" not in job.stderr


def test_a_driver_that_is_too_old_is_one_message(unbroken, monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    for name, value in {"device_count": lambda: 2, "init": refuse, "set_device": refuse}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    assert main(["doctor"]) == 1
    shown = capsys.readouterr()
    assert "can use: 0 of 2" in shown.out and "too old (found version 12020)" in shown.err
    for start in (hvdtrain.HorovodMixin, lambda: hvdtrain.Calculator(unbroken, "cuda")):
        with pytest.raises(InputError, match=r"too old.*cpu"):
            start()


def test_metrics_state_and_checkpoints_land_on_each_ranks_own_gpu(two_gpus, unbroken):
    job, tmp_path = two_gpus
    assert "2 on cuda" in job.stdout
    for rank in (0, 1):
        gpu = [f"cuda:{rank}"]
        landings = json.loads((tmp_path / f"{rank}.json").read_text())
        assert landings == {"broadcast": [gpu, [[1], [1]]], "mean": [gpu, 1.5], "resumed": gpu}
    harness.assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.parametrize("wrong", [lambda x: x + x.to("cuda:0"), lambda x: x + x.cpu(), lambda x: x[1:].exp().numpy()])
def test_pretended_gpus_refuse_what_real_ones_do(wrong):
    with pretend_gpus(2), pytest.raises(RuntimeError, match="cuda:1"):
        wrong(torch.ones(3, device="cuda:1"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_run_equals_a_cpu_run(sample_data, tmp_path):
    for device in ("cpu", "cuda"):
        hvdtrain.train(samples.config(sample_data, tmp_path / device, device=device))
    harness.assert_same_run(tmp_path / "cuda", tmp_path / "cpu")
