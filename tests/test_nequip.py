"""The network against the nequip package, and its kernels against plain torch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule

from hvdtrain.data.neighbours import find_pairs
from hvdtrain.graph import Graph
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential

ELEMENTS = ["H", "C", "N", "O", "Cu"]
CUTOFF = 3.5
SMALL = {
    "layers": 3,
    "l_max": 2,
    "features": 4,
    "parity": True,
    "radial_hidden": [6, 5],
    "average_neighbours": 2.0,
    "dtype": torch.float64,
}


def build(kernels="torch", seed=0, **changes):
    torch.manual_seed(seed)
    network = NequIP(ELEMENTS, CUTOFF, **SMALL | changes)
    network.use_kernels(kernels)
    return Potential(network, ELEMENTS, CUTOFF).eval()


def graph_of(frames, dtype=torch.float64):
    species = [np.array([ELEMENTS.index(symbol) for symbol in frame.symbols]) for frame in frames]
    pairs = [find_pairs(frame.positions, frame.cell.array, frame.pbc, CUTOFF) for frame in frames]
    return Graph.join(species, pairs, dtype)


def predict(potential, *frames):
    volumes = torch.tensor([frame.cell.volume or 1.0 for frame in frames], dtype=torch.float64)
    return potential(graph_of(frames, potential.network.embedding.dtype), volumes)


def crystal():
    """A skewed cell without symmetry, so small that atoms pair with their own images."""
    cell = [[2.9, 0.2, 0.0], [0.5, 3.3, 0.1], [-0.3, 0.4, 4.1]]
    places = [[0.02, 0.05, 0.0], [0.45, 0.5, 0.3], [0.8, 0.2, 0.62], [0.2, 0.7, 0.8]]
    return Atoms("CuOHO", scaled_positions=places, cell=cell, pbc=True)


def ethanol():
    atoms = molecule("CH3CH2OH")
    atoms.rattle(0.1, seed=1)
    return atoms


def assert_close(actual, expected, tolerance=1e-11):
    """Relative to the largest entry, so that the small outputs of an untrained network prove something."""
    actual, expected = torch.as_tensor(actual).double(), torch.as_tensor(expected).double()
    assert expected.abs().max() > 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def stress_matrix(prediction):
    return prediction["stress"][0][torch.tensor([[0, 5, 4], [5, 1, 3], [4, 3, 2]])].numpy()


@pytest.fixture(scope="module", params=["torch", "fused"])
def potential(request):
    return build(request.param)


def test_a_graph_without_pairs_predicts_and_trains(potential):
    training = copy.deepcopy(potential).train()
    prediction = predict(training, Atoms("H"), Atoms("CO", [[0, 0, 0], [9, 0, 0]]))
    assert not any(values.any() for values in prediction.values())
    loss = (prediction["energy"] - 1).square().sum() + (prediction["forces"] - 1).square().sum()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, list(training.parameters())))


def test_pairs_beyond_the_cutoff_add_nothing(potential):
    graph = graph_of([Atoms("CO", [[0, 0, 0], [3, 0, 0]])])
    assert potential(graph)["forces"].any()
    beyond = potential(replace(graph, pair_vectors=graph.pair_vectors * 1.3))
    assert not beyond["energy"].any() and not beyond["forces"].any()


def training_gradients(potential):
    prediction = predict(potential.train(), ethanol(), crystal(), bulk("Cu"))
    loss = sum((prediction[name] - 0.1).square().sum() for name in ("energy", "forces", "stress"))
    return torch.autograd.grad(loss, list(potential.parameters()))


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 1e-11),
        ({"l_max": 3, "layers": 2, "features": 3, "radial_hidden": [], "radial_basis": 5}, 1e-11),
        ({"l_max": 1, "layers": 5, "features": 48, "dtype": torch.float32}, 2e-4),
    ],
)
def test_fused_kernels_give_plain_torchs_parameter_gradients(changes, tolerance):
    fused, plain = (training_gradients(build(kernels, **changes)) for kernels in ("fused", "torch"))
    for actual, expected in zip(fused, plain, strict=True):
        assert_close(actual, expected, tolerance)  # which also shows that no parameter is dead


@pytest.mark.parametrize("kernels", ["torch", "fused"])
def test_loaded_coefficients_are_followed(kernels):
    small = {"layers": 2, "l_max": 1}
    potential = build(kernels, **small)
    original = predict(potential, ethanol())["forces"]
    state = copy.deepcopy(potential.network.state_dict())
    state["coefficients.1_1_0"] *= -1
    potential.network.load_state_dict(state)
    assert (predict(potential, ethanol())["forces"] - original).abs().max() > 0.01 * original.abs().max()

    # The one path with these degrees comes last, and the sign of its radial weights undoes the change.
    state["layers.1.radial.2"][:, -SMALL["features"] :] *= -1
    potential.network.load_state_dict(state)
    assert_close(predict(potential, ethanol())["forces"], original)


def test_the_names_and_shapes_of_saved_tensors_stay_as_they_are():
    network = build(layers=2, l_max=1, radial_hidden=[6]).network
    assert {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()} == {
        "embedding": (5, 4),
        "readout": (4, 1),
        "coefficients.0_0_0": (1, 1, 1),
        "coefficients.0_1_1": (1, 3, 3),
        "coefficients.1_1_0": (3, 3, 1),
        "layers.0.radial.0": (8, 6),
        "layers.0.radial.1": (6, 8),
        "layers.0.mix_in.0e": (4, 4),
        "layers.0.mix_out.0e": (4, 8),
        "layers.0.mix_out.1o": (4, 4),
        "layers.1.radial.0": (8, 6),
        "layers.1.radial.1": (6, 8),
        "layers.1.mix_in.0e": (4, 4),
        "layers.1.mix_in.1o": (4, 4),
        "layers.1.mix_out.0e": (8, 4),
        "layers.1.self_connection.0e": (4, 4, 4),
    }


def test_plain_torch_never_reads_a_value_back_from_its_device():
    """Meta tensors hold no values, so anything that would make the host wait for a GPU raises."""
    potential = build().to("meta").train()
    prediction = potential(graph_of([crystal()]).map(lambda tensor: tensor.to("meta")))
    gradients = torch.autograd.grad(prediction["forces"].square().sum(), list(potential.parameters()))
    assert all(gradient.is_meta for gradient in gradients)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layers", "l_max", "parity", "radial_hidden"),
    [(2, 0, True, []), (1, 2, False, [7]), (5, 1, True, [7, 7]), (3, 2, False, [7]), (3, 3, True, [7])],
)
def test_converted_weights_predict_what_nequip_predicts(layers, l_max, parity, radial_hidden):
    pytest.importorskip("nequip")
    from benchmarks.nequip_peer import build_peer, copy_weights, peer_batch

    changes = {"layers": layers, "l_max": l_max, "parity": parity, "radial_hidden": radial_hidden}
    peer, potential = build_peer(ELEMENTS, CUTOFF, **SMALL | changes), build(**changes)
    copy_weights(peer, potential.network)
    boxed = ethanol()
    boxed.set_cell([6.0, 7.0, 8.0])
    boxed.pbc = True
    expected = peer.eval()(peer_batch([crystal(), boxed], ELEMENTS, CUTOFF))
    actual = predict(potential, crystal(), boxed)
    assert_close(actual["energy"], expected["total_energy"].detach().flatten(), 1e-9)
    assert_close(actual["forces"], expected["forces"].detach(), 1e-9)
    assert_close(stress_matrix(actual), expected["stress"][0].detach(), 1e-9)
