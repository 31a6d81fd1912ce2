"""Whole runs and the calculator on a GPU, with the default model and synthetic frames.

With HVDTRAIN_TEST_DEVICE=cpu they are rehearsed on the CPU. With `cuda`, a missing GPU fails them instead of skipping.
scripts/gpu_check.sh picks tests by the words environment, horovod, kernels, resume and calculator in their names.
"""

import os
import platform
import signal
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet
from safetensors.numpy import load_file

import hvdtrain
from hvdtrain import cli
from hvdtrain.training.optim.update import Update
from tests import harness

DEVICE = os.environ.get("HVDTRAIN_TEST_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
# Rounding alone gives 1e-5 in a float32 stress on a CPU, so float64 is the sharp test.
TOLERANCES = {"float32": 5e-4, "float64": 1e-10}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        "HVDTRAIN_TEST_DEVICE" not in os.environ and not torch.cuda.is_available(), reason="needs a GPU"
    ),
]


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    """The labelled Cu-Au crystals of `hvdtrain init`, with 4 to 16 atoms each."""
    folder = tmp_path_factory.mktemp("gpu") / "example"
    assert cli.main(["init", str(folder)]) == 0
    return ase.io.read(folder / "train.xyz", ":")


def configure(run, frames, kernels, dtype="float32", validation=0, **training):
    """A config that trains on stress too, so that every derivative is taken."""
    ase.io.write(run.with_suffix(".xyz"), frames)
    return {
        "output": run,
        "device": DEVICE,
        "dtype": dtype,
        "data": {"train": run.with_suffix(".xyz"), "validation": validation},
        "model": {"kernels": kernels},
        "loss": {"stress": 10.0},
        "training": training,
    }


def train(config, signal_after=None):
    """Return the state in which the run ends, and the gradient of each step that this process took."""
    gradients = []

    def apply(update, gradient, *arguments):
        real_apply(update, gradient, *arguments)
        assert gradient.device.type == DEVICE
        gradients.append(gradient.cpu().numpy().copy())
        if len(gradients) == signal_after:
            signal.raise_signal(signal.SIGUSR1)

    real_apply = Update.apply
    with mock.patch.object(Update, "apply", apply):
        return hvdtrain.train(config).state, gradients


def metric(config, field, split=None):
    return [record[field] for record in harness.records(Path(config["output"]), split)]


def assert_near(actual, expected, tolerance):
    """The largest difference is within that share of the largest expected value, which must not be zero."""
    assert np.shape(actual) == np.shape(expected)
    assert np.size(expected) > 0
    assert np.abs(np.subtract(actual, expected)).max() < tolerance * np.abs(expected).max()


def assert_same_calculators(actual, expected, frames, tolerance):
    """Compare on crystals of 4 to 256 atoms, and on a cluster with an atom that has no neighbours."""
    supercell = max(frames, key=len).repeat((2, 2, 4))
    cluster = Atoms(frames[-1].symbols, frames[-1].positions) + Atoms("Cu", [(40, 0, 0)])
    totals = []
    for atoms in [*frames[-4:], supercell, cluster]:
        totals.append((actual.get_potential_energy(atoms), expected.get_potential_energy(atoms)))
        for name in ("energies", "forces", "stress") if atoms.pbc.all() else ("energies", "forces"):
            assert_near(actual.get_property(name, atoms), expected.get_property(name, atoms), tolerance)
    assert_near(*np.transpose(totals), tolerance)  # a single total may be near zero, so they share one scale


def test_the_environment_computes_on_the_device():
    print(f"Python {platform.python_version()} on {platform.platform()}")
    print(f"torch {torch.__version__} for CUDA {torch.version.cuda}")
    for gpu in range(torch.cuda.device_count()):
        print(torch.cuda.get_device_properties(gpu))
    assert torch.ones(3, device=DEVICE).sum().item() == 3


def test_horovod_and_the_mixin_work_with_a_rank_on_each_device(tmp_path):
    """With one GPU, NCCL runs but moves nothing between devices."""
    ranks = torch.cuda.device_count() if ON_GPU else 2
    job = harness.python_job(ranks, "tests.programs.gpu_collectives", DEVICE, cwd=tmp_path).finish()
    assert job.stdout.count("all checks passed") == ranks


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_fused_kernels_agree_with_plain_torch(dtype, frames, tmp_path):
    # Adam and clipping would hide a wrong factor from the weights, so the gradient itself is compared.
    training = {"batch_size": 10, "epochs": 2, "clip_norm": None}
    fused = configure(tmp_path / "fused", frames[:10], "fused", dtype, **training)
    plain = configure(tmp_path / "plain", frames[:10], "torch", dtype, **training)
    _, fused_gradients = train(fused)
    _, plain_gradients = train(plain)
    assert_near(fused_gradients[0], plain_gradients[0], TOLERANCES[dtype])
    assert_near(metric(fused, "loss"), metric(plain, "loss"), TOLERANCES[dtype])
    calculators = [hvdtrain.Calculator(plain["output"], DEVICE, kernels) for kernels in ("fused", "torch")]
    assert_same_calculators(*calculators, frames, TOLERANCES[dtype])


def test_a_run_stopped_within_an_epoch_resumes_to_the_same_result(frames, tmp_path):
    settings = {"kernels": "fused", "dtype": "float64", "validation": 0.1, "batch_size": 10, "epochs": 4}
    unbroken = configure(tmp_path / "unbroken", frames[:50], **settings)
    broken = configure(tmp_path / "broken", frames[:50], **settings)
    # Each leg has a new process, so that only the checkpoint can carry anything over.
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as pool:
        state, all_steps = pool.submit(train, unbroken).result()
        assert state == "finished"
        state, steps_before = pool.submit(train, broken, signal_after=7).result()
        assert state == "stopped"
        state, steps_after = pool.submit(train, broken).result()
        assert state == "finished"
    losses = metric(unbroken, "loss", "train")
    assert losses[-1] < losses[0]
    assert len(steps_before) not in metric(unbroken, "step"), "it stopped at the end of an epoch"
    assert len(steps_before) + len(steps_after) == len(all_steps), "it started anew"

    tolerance = 1e-8  # not zero, because a GPU's atomic additions come in any order
    for field in ("loss", "energy_rmse", "forces_rmse", "stress_rmse"):
        assert_near(metric(broken, field), metric(unbroken, field), tolerance)
    assert_near(saved_weights(broken), saved_weights(unbroken), tolerance)


def saved_weights(config):
    tensors = load_file(config["output"] / "model.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


@pytest.fixture(scope="module")
def model(frames, tmp_path_factory):
    return hvdtrain.train(configure(tmp_path_factory.mktemp("model") / "run", frames, "fused", epochs=3)).model


def gpu_allocations():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0) if ON_GPU else 0


def test_the_calculator_agrees_with_plain_torch_on_the_cpu(model, frames):
    reference = hvdtrain.Calculator(model, "cpu", "torch")
    allocations = gpu_allocations()
    assert_same_calculators(hvdtrain.Calculator(model, DEVICE, "fused"), reference, frames, TOLERANCES["float32"])
    if ON_GPU:
        assert gpu_allocations() > allocations


def test_the_calculator_conserves_energy_and_replays_graphs_in_md(model, frames):
    start = max(frames, key=len).copy()
    thermal_momenta = np.sqrt(start.get_masses() * units.kB * 600)[:, None]
    start.set_momenta(thermal_momenta * np.random.default_rng(0).normal(size=(len(start), 3)))
    calculator = hvdtrain.Calculator(model, DEVICE, "fused")
    displacements, potential, kinetic = dynamics(start, calculator, steps=100)
    # Trajectories part with time, whatever computes them, so only the first steps are compared.
    expected, _, _ = dynamics(start, hvdtrain.Calculator(model, "cpu", "torch"), steps=20)
    assert_near(displacements[20], expected[20], TOLERANCES["float32"])
    # Forces that are not the energy's gradient change the total about as much as its two terms.
    assert np.ptp(potential + kinetic) / np.ptp(potential) <= 1e-2
    if ON_GPU:
        assert calculator._model.cuda_graphs.count > 0


def dynamics(start, calculator, steps):
    """Return the displacements, potential energies and kinetic energies, from the start on."""
    atoms = start.copy()
    atoms.calc = calculator
    states = []
    for _ in VelocityVerlet(atoms, timestep=2 * units.fs).irun(steps):
        states.append((atoms.positions - start.positions, atoms.get_potential_energy(), atoms.get_kinetic_energy()))
    return [np.array(series) for series in zip(*states, strict=True)]
