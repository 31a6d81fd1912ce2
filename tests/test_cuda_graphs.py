"""Padding and the decisions around CUDA graphs, on the CPU, with a recorder that replays on the same buffers."""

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
from tests import harness, samples


class Recorder:
    """As in a shared pool, a replay spoils the results of all other recordings."""

    def __init__(self, device):
        self.pool = []

    @staticmethod
    def works_on(device):
        return True

    def record(self, work):
        def replay():
            for tensor in self.pool:
                tensor.fill_(torch.nan)
            for name, values in work().items():
                results[name].copy_(values)

        results = {name: torch.full_like(values, torch.nan) for name, values in work().items()}
        self.pool += results.values()
        return replay, results


class StaleRecorder(Recorder):
    def record(self, work):
        return lambda: None, work()


class FailingRecorder(Recorder):
    def record(self, work):
        raise RuntimeError("operation not permitted when stream is capturing")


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
    [{}, {"training": {"max_edges": 400}, "model": {"zbl": True, "radial_knots": None}}],
    ids=["whole batches", "micro-batches"],
)
def test_padded_and_replayed_steps_give_the_same_run(sample_data, tmp_path, monkeypatch, made, sections):
    """One frame has stress, so most batches have none."""
    sections = sections | {"training": sections.get("training", {}) | {"epochs": 4}}
    hvdtrain.train(samples.config(sample_data, tmp_path / "plain", **sections))
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    hvdtrain.train(samples.config(sample_data, tmp_path / "replayed", **sections))
    harness.assert_same_run(tmp_path / "replayed", tmp_path / "plain")
    assert made[0].count == 0 and made[1].count > 5


def test_a_replayed_force_call_gives_the_same_results(unbroken, monkeypatch):
    expected = trajectory(hvdtrain.Calculator(unbroken, "cpu"), 18)
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    calculator = hvdtrain.Calculator(unbroken, "cpu")
    with torch.inference_mode():
        harness.assert_close(trajectory(calculator, 3), expected[:3], 1e-12)
    assert calculator._cuda_graphs.count == 0
    harness.assert_close(trajectory(calculator, 18), expected, 1e-12)
    assert calculator._cuda_graphs.count > 9


def test_plain_torch_is_neither_padded_nor_recorded(unbroken, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "Recorder", Recorder)
    calculator, atoms = hvdtrain.Calculator(unbroken, "cpu", "torch"), set()
    calculator._potential.register_forward_pre_hook(lambda _, inputs: atoms.add(len(inputs[0].species)))
    trajectory(calculator)
    assert atoms == {8} and calculator._cuda_graphs.count == 0


@pytest.mark.parametrize(
    ("recorder", "reason"),
    [(StaleRecorder, "differs from the plain call"), (FailingRecorder, "not permitted"), (Recorder, "memory")],
)
def test_trouble_is_announced_once_and_changes_no_result(unbroken, monkeypatch, caplog, recorder, reason):
    expected = trajectory(hvdtrain.Calculator(unbroken, "cpu"))
    monkeypatch.setattr(cuda_graphs, "Recorder", recorder)
    calculator = hvdtrain.Calculator(unbroken, "cpu")

    def run_out(*_):
        if reason == "memory" and calculator._cuda_graphs._recordings:
            raise torch.OutOfMemoryError

    calculator._potential.register_forward_pre_hook(run_out)
    harness.assert_close(trajectory(calculator), expected, 1e-12)
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "plain launches" in warning and reason in warning and calculator._cuda_graphs.count == 0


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
