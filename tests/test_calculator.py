"""The Calculator under the settings and threads of the program around it."""

import contextlib
import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from ase import Atoms

import hvdtrain
from hvdtrain.geometry.graph import Graph, Pairs
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential
from hvdtrain.training.optim.update import Update
from tests import harness, samples


@pytest.fixture(scope="module")
def single(sample_data, tmp_path_factory):
    """A float32 model."""
    config = samples.config(sample_data, tmp_path_factory.mktemp("single"), dtype="float32", training={"epochs": 1})
    return hvdtrain.train(config).model


def crystal(seed=0):
    return samples.crystal(np.random.RandomState(seed))


def before_the_network(hook, monkeypatch):
    real = NequIP.with_pair_gradients
    monkeypatch.setattr(NequIP, "with_pair_gradients", lambda *arguments: hook(*arguments) or real(*arguments))


def results(calculator, atoms):
    return [calculator.get_property(name, atoms) for name in ("energy", "forces", "stress")]


@pytest.mark.parametrize("kernels", ["fused", "torch"])
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_the_callers_mode_changes_no_result(single, kernels, mode):
    expected = results(hvdtrain.Calculator(single, "cpu", kernels), crystal())
    made_outside = hvdtrain.Calculator(single, "cpu", kernels)
    with mode():
        for calculator in (made_outside, hvdtrain.Calculator(single, "cpu", kernels)):
            harness.assert_close(results(calculator, crystal()), expected, 0)
    assert np.abs(expected[1]).max() > 1e-4


def test_training_under_no_grad_still_learns(sample_data, tmp_path, unbroken):
    with torch.no_grad():
        hvdtrain.train(samples.config(sample_data, tmp_path))
    harness.assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("shift", [0, 1], ids=["same place", "periodic image"])
def test_coincident_atoms_are_named_and_leave_no_old_result(single, shift):
    calculator, atoms = hvdtrain.Calculator(single, "cpu"), crystal()
    calculator.calculate(atoms)
    atoms.positions[3] = atoms.positions[1] + shift * atoms.cell[0]
    for ask in (calculator.calculate, calculator.get_forces):
        with pytest.raises(hvdtrain.InputError, match=r"atoms 1 and 3, .* in the same place"):
            ask(atoms)


def test_a_result_that_is_not_finite_is_an_error(single):
    calculator = hvdtrain.Calculator(single, "cpu")
    calculator._model.potential.scale.fill_(torch.inf)
    with pytest.raises(hvdtrain.InputError, match=r"NaN or infinity.*atoms 0 and 1, 2 Å apart"):
        calculator.get_forces(samples.dimer(2.0))


def test_float64_gives_a_float32_model_exact_derivatives(single):
    def error_of_force(calculator):
        moved = [crystal(), crystal()]
        moved[0].positions[0, 0] += 1e-5
        moved[1].positions[0, 0] -= 1e-5
        up, down = map(calculator.get_potential_energy, moved)
        return abs((down - up) / 2e-5 - calculator.get_forces(crystal())[0, 0])

    narrow, wide = hvdtrain.Calculator(single), hvdtrain.Calculator(single, "cpu", "fused", False, "float64")
    assert error_of_force(wide) < 1e-8 < error_of_force(narrow)
    harness.assert_close(results(wide, crystal()), results(narrow, crystal()), 1e-5)
    with pytest.raises(hvdtrain.InputError, match='"float32" or "float64"'):
        hvdtrain.Calculator(single, dtype="half")


def test_threads_that_share_a_calculator_get_their_own_results(single):
    calculator, frames = hvdtrain.Calculator(single, "cpu"), [crystal(seed) for seed in range(60)]
    expected = [results(copy.deepcopy(calculator) if n == 0 else calculator, a) for n, a in enumerate(frames)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            harness.assert_close(list(pool.map(lambda atoms: results(calculator, atoms), frames)), expected, 0)
    finally:
        sys.setswitchinterval(interval)


def test_calculators_of_two_dtypes_in_two_threads_keep_their_own_default(single, monkeypatch):
    narrow, wide = hvdtrain.Calculator(single, "cpu"), hvdtrain.Calculator(single, "cpu", dtype=torch.float64)
    inside, seen = threading.Barrier(2), {}

    def linger(network, *_):
        with contextlib.suppress(threading.BrokenBarrierError):
            inside.wait(0.3)
        seen[network.embedding.dtype] = torch.get_default_dtype()

    before_the_network(linger, monkeypatch)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda calculator: calculator.get_forces(crystal()), (wide, narrow)))
    assert seen == {torch.float32: torch.float32, torch.float64: torch.float64}
    assert torch.get_default_dtype() == torch.float32


def precisions():
    backends = torch.backends
    owners = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [owner.fp32_precision for owner in owners]


@pytest.fixture(params=["older switch", "newer switch"])
def tf32(request):
    if request.param == "older switch":
        torch.backends.cuda.matmul.allow_tf32 = True
    else:
        torch.backends.fp32_precision = "tf32"
    yield request.param
    if request.param == "older switch":
        assert torch.backends.cuda.matmul.allow_tf32
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.fp32_precision = "none"
    assert precisions() == ["none", "tf32", "tf32", "none"]  # nothing has stopped inheriting


def test_tf32_is_off_while_hvdtrain_computes_and_on_again_afterwards(tf32, sample_data, tmp_path, monkeypatch):
    users_precisions = precisions()
    seen = []
    apply = Update.apply
    monkeypatch.setattr(Update, "apply", lambda *arguments: seen.append(precisions()) or apply(*arguments))
    calculator = hvdtrain.Calculator(
        hvdtrain.train(samples.config(sample_data, tmp_path, training={"epochs": 1})).model
    )
    before_the_network(lambda *_: seen.append(precisions()), monkeypatch)
    calculator.get_forces(Atoms("Cu2", [[0, 0, 0], [0, 0, 2]]))
    assert seen == [["ieee"] * 4] * 7 and precisions() == users_precisions


def test_the_stress_of_a_million_pairs_keeps_float32s_digits():
    class Springs(torch.nn.Module):
        def forward(self, graph):
            return graph.pair_vectors.square().sum().expand(2) / 4

    vectors = np.random.RandomState(0).uniform(1, 2, (1_000_000, 3)).astype(np.float32)
    graph = Graph.join([np.zeros(2)], [Pairs(np.tile([0, 1], (len(vectors), 1)), vectors)], torch.float32)
    stress = Potential(Springs(), ["H"], 5.0).eval()(graph, torch.ones(1))["stress"]
    np.testing.assert_allclose(stress[0, :3], np.square(vectors.astype(float)).sum(0), rtol=2e-7)


def test_a_parameter_that_could_have_no_effect_is_refused(single):
    with pytest.raises(hvdtrain.InputError, match="cannot change its head"):
        hvdtrain.Calculator(single, "cpu").set(head="hse")
