"""Padding and the decisions around CUDA graphs, on the CPU, with a recorder that replays operations."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hvdtrain
from hvdtrain.config.schema import LossConfig
from hvdtrain.evaluation.loss import Loss
from hvdtrain.geometry import padding
from hvdtrain.geometry.padding import Size, Sizes
from hvdtrain.models import cuda_graphs
from hvdtrain.models.repulsive_core import RepulsiveCore
from hvdtrain.training.optim import recording
from hvdtrain.training.step import Stepper
from tests import harness, samples
from tests.programs.pretend_gpus import pretend_gpus
from tests.replaying import Recorder


class StaleRecorder(Recorder):
    def record(self, work):
        return lambda: None, work()


class FailingRecorder(Recorder):
    def record(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")


@pytest.fixture(autouse=True)
def core_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(RepulsiveCore, "is_idle", lambda self, graph: False)


@pytest.fixture
def made(monkeypatch):
    """Every instance of CudaGraphs that is made."""
    instances = []
    initialise = cuda_graphs.CudaGraphs.__init__

    def noting(self, model):
        instances.append(self)
        initialise(self, model)

    monkeypatch.setattr(cuda_graphs.CudaGraphs, "__init__", noting)
    return instances


def trajectory(calculator, steps=6):
    atoms, results = samples.crystal(np.random.RandomState(0), (2, 1, 1)), []
    for step in range(steps):
        atoms.rattle(0.05, step)
        atoms.pbc = step < 12
        calculator.calculate(atoms)
        results.append(calculator.results)
    return results


@pytest.mark.parametrize(
    "sections",
    [
        {"optimizer": {"name": "soap", "lr": 0.01, "weight_decay": 0.1}, "training": {"clip_norm": 0.05}},
        {"optimizer": {"name": "muon", "lr": 0.01, "relative": True}},
        {"training": {"max_edges": 400}, "model": {"zbl": True, "radial_knots": None}},
    ],
    ids=["soap", "muon", "adam in micro-batches"],
)
def test_padded_and_replayed_steps_give_the_same_run(sample_data, tmp_path, monkeypatch, caplog, made, sections):
    """One frame has stress, so most batches have none."""
    sections = sections | {"training": sections.get("training", {}) | {"epochs": 4}}
    hvdtrain.train(samples.config(sample_data, tmp_path / "plain", **sections))
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    monkeypatch.setattr(recording, "Recorder", Recorder)
    hvdtrain.train(samples.config(sample_data, tmp_path / "replayed", **sections))
    harness.assert_same_run(tmp_path / "replayed", tmp_path / "plain")
    plain_steps, plain_validation, steps, validation = (graphs.count for graphs in made)
    assert plain_steps == plain_validation == 0
    assert steps > 5
    assert validation > 0
    assert "plain launches" not in caplog.text


@pytest.mark.parametrize(
    "work",
    [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor([1.0]), lambda x: x.numpy()],
    ids=["item", "mask", "upload", "download"],
)
def test_the_recorder_refuses_what_needs_the_host(work):
    values = torch.ones(3)
    with pytest.raises(RuntimeError, match="not permitted"):
        Recorder("cpu").record(lambda: {"result": work(values)})


def test_a_replay_reads_tensors_anew_and_keeps_python_values():
    values, factor = torch.ones(2), [2]
    replay, results = Recorder("cpu").record(lambda: {"result": values * factor[0]})
    values += 1
    factor[0] = 5
    replay()
    assert results["result"].tolist() == [4, 4]


def test_an_update_that_cannot_be_replayed_is_announced_and_still_done(monkeypatch, caplog):
    monkeypatch.setattr(recording, "Recorder", Recorder)
    values = torch.ones(2)
    recorded = recording.RecordedWork(values.device, lambda: [values])

    def double():
        values.add_(values[0].item())

    for _ in range(3):
        recorded.run(double, key="double")
    assert values.tolist() == [8, 8]
    assert caplog.text.count("plain launches") == 1


def test_the_host_waits_for_a_gpu_once_in_a_step(sample_data, tmp_path, monkeypatch):
    real_step, waits_by_step = Stepper.step, []

    def step(*arguments):
        waits.clear()
        result = real_step(*arguments)
        waits_by_step.append(list(waits))
        return result

    monkeypatch.setattr(Stepper, "step", step)
    monkeypatch.setattr(recording.Recorder, "works_on", lambda device: False)
    sections = {"model": {"kernels": "torch"}, "optimizer": {"name": "soap"}, "device": "cuda"}
    sections["training"] = {"epochs": 2, "clip_norm": 0.05, "max_edges": 400}
    torch.optim.SGD([torch.zeros(1)])  # torch's compiler is imported on first use, and would ask the GPUs
    with pretend_gpus(1) as waits:
        hvdtrain.train(samples.config(sample_data, tmp_path, **sections))
    assert waits_by_step == [["download"]] * 12


def test_a_replayed_force_call_gives_the_same_results(unbroken, monkeypatch):
    expected = trajectory(hvdtrain.Calculator(unbroken, "cpu"), 18)
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    calculator = hvdtrain.Calculator(unbroken, "cpu")
    with torch.inference_mode():
        harness.assert_close(trajectory(calculator, 3), expected[:3], 1e-12)
    assert calculator._model.cuda_graphs.count == 0
    harness.assert_close(trajectory(calculator, 18), expected, 1e-12)
    assert calculator._model.cuda_graphs.count > 9


def test_plain_torch_is_neither_padded_nor_recorded(unbroken, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    calculator, atoms = hvdtrain.Calculator(unbroken, "cpu", "torch"), set()
    calculator._model.potential.register_forward_pre_hook(lambda _, inputs: atoms.add(len(inputs[0].species)))
    trajectory(calculator)
    assert atoms == {8} and calculator._model.cuda_graphs.count == 0


@pytest.mark.parametrize(
    ("recorder", "reason"),
    [(StaleRecorder, "differs from the plain call"), (FailingRecorder, "not permitted"), (Recorder, "memory")],
)
def test_trouble_is_announced_once_and_changes_no_result(unbroken, monkeypatch, caplog, recorder, reason):
    expected = trajectory(hvdtrain.Calculator(unbroken, "cpu"))
    monkeypatch.setattr(cuda_graphs, "Recorder", recorder)
    calculator = hvdtrain.Calculator(unbroken, "cpu")

    def run_out(*_):
        if reason == "memory" and calculator._model.cuda_graphs._recordings:
            raise torch.OutOfMemoryError

    calculator._model.potential.register_forward_pre_hook(run_out)
    harness.assert_close(trajectory(calculator), expected, 1e-12)
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "plain launches" in warning and reason in warning and calculator._model.cuda_graphs.count == 0


def test_sizes_are_few_and_spread_the_added_pairs():
    random = np.random.RandomState(0)
    sizes = Sizes(89)
    padded = []
    for atoms in random.randint(100, 500, 500).tolist():
        real = Size(atoms * random.randint(15, 30), atoms, 8, random.randint(15, 30))
        size = sizes.choose(real)
        padded.append(size)
        assert size.suits(real)
    assert len(set(padded)) < padding.MOST_SIZES
    others = {sizes.choose(Size(10, 5, 3**power, 1)) for power in range(40)}
    assert None in others and len({*padded, *others} - {None}) == padding.MOST_SIZES


@pytest.mark.parametrize("kind", ["mse", "mae", "huber"])
def test_the_slopes_are_those_of_the_penalties(kind):
    loss, errors = Loss(LossConfig(kind=kind, huber_delta=0.5)), torch.linspace(-1, 1, 9).requires_grad_()
    weights = torch.arange(9.0)
    (expected,) = torch.autograd.grad(loss.penalties(errors) @ weights, errors)
    torch.testing.assert_close(loss.slopes(errors, SimpleNamespace(loss_weights=weights)), expected)
