"""The network against the nequip package, and its kernels against plain torch."""

import copy
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.data import chemical_symbols

from hvdtrain.config.schema import ModelConfig
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.kernels import passes, reference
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
    "radial_knots": 16,
    "self_connections": 2,
    "average_neighbours": 2.0,
    "dtype": torch.float64,
}
AS_NEQUIP = {"radial_knots": None, "self_connections": None}
SHARED = {"parity": False, "self_connection": "shared", "first_self_connection": True, "features": [4, 2, 2]}
AS_SEVENNET = SHARED | {"radial_knots": None, "xplor_start": 2.5, "element_scales": True, "head_biases": True}
AS_SEVENNET["paths"] = [[a, b, c] for a in range(3) for b in range(3) for c in range(abs(a - b), min(a + b, 2) + 1)]
AS_NEQUIX = SHARED | {"norm": True, "gate_gain": 1.5, "embedding_width": 6, "envelope_order": 4}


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


@pytest.fixture(scope="module", params=["torch", "fused", "torch as nequip", "fused as nequip"])
def potential(request):
    return build(request.param.split()[0], **AS_NEQUIP if "nequip" in request.param else {})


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


def test_a_nan_in_one_frame_stays_there_and_reaches_the_gradient(potential):
    training, graph = copy.deepcopy(potential).train(), graph_of([ethanol(), crystal()])
    graph.pair_vectors[0, 0] = torch.nan
    prediction = training(graph)
    assert prediction["energy"].isnan().tolist() == [True, False]
    assert prediction["forces"][:9].isnan().any() and prediction["forces"][9:].isfinite().all()
    assert torch.autograd.grad(prediction["forces"].square().sum(), training.network.readout)[0].isnan().any()


def test_the_radial_weights_end_at_the_cutoff_with_their_slope_and_curvature():
    network = build().network
    lengths = torch.tensor([0.99, 1.0, 1.01, 50.0], dtype=torch.float64, requires_grad=True)
    for table in network._tables(network.weights_for(graph_of([ethanol()])), None, fused=False):
        values = reference.read_table(network.layout, table, lengths).sum(1)
        for _ in range(3):
            assert values[0] != 0 and not values[1:].any()
            (values,) = torch.autograd.grad(values.sum(), lengths, create_graph=True)


@pytest.mark.parametrize("kernels", ["torch", "fused"])
def test_force_constants_are_continuous_across_knots_and_the_cutoff(kernels):
    potential, step, knots = build(kernels), 1e-6, SMALL["radial_knots"]

    def force(distance):
        return predict(potential, Atoms("COH", [[0, 0, 0], [distance, 0, 0], [0.3, 1, 0]]))["forces"][1, 0].item()

    forces = np.array([[force(CUTOFF * n / knots + s) for s in (-step, 0, step)] for n in range(4, knots + 1)])
    assert_close(*np.diff(forces).T, 1e-4)


def training_loss(potential):
    prediction = predict(potential.train(), ethanol(), crystal(), bulk("Cu"))
    return sum((prediction[name] - 0.1).square().sum() for name in ("energy", "forces", "stress"))


def training_gradients(potential):
    trained = [p for p in potential.parameters() if p.requires_grad]
    return torch.autograd.grad(training_loss(potential), trained, materialize_grads=True)


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 1e-11),
        (AS_NEQUIP, 1e-11),
        ({"features": [6, 3, 5], "radial_knots": 9}, 1e-11),
        (AS_SEVENNET, 1e-11),
        (AS_NEQUIX, 1e-11),
        ({"self_connection": "separate", "first_self_connection": True}, 1e-11),
        ({"layers": 1, "features": 1, "radial_hidden": []}, 1e-11),
        ({"l_max": 3, "layers": 2, "features": 3, "radial_hidden": [], "radial_basis": 5} | AS_NEQUIP, 1e-11),
        ({"l_max": 1, "layers": 5, "features": [48, 16], "dtype": torch.float32}, 2e-4),
    ],
)
def test_fused_kernels_give_plain_torchs_parameter_gradients(changes, tolerance):
    fused, plain = (training_gradients(build(kernels, **changes)) for kernels in ("fused", "torch"))
    for actual, expected in zip(fused, plain, strict=True):
        assert_close(actual, expected, tolerance)  # which also shows that no parameter is dead


def test_forces_and_parameter_gradients_match_finite_differences(potential):
    potential, step, random = copy.deepcopy(potential), 1e-5, np.random.RandomState(0)
    direction, above, below = random.normal(size=(4, 3)), crystal(), crystal()
    above.positions += step * direction
    below.positions -= step * direction
    work = (predict(potential, below)["energy"] - predict(potential, above)["energy"]) / (2 * step)
    assert_close((predict(potential, crystal())["forces"].numpy() * direction).sum(), work[0], 1e-6)

    rates = []
    for parameter, gradient in zip(potential.parameters(), training_gradients(potential), strict=True):
        direction, losses = torch.from_numpy(random.normal(size=parameter.shape)), []
        for shift in (step, -2 * step):
            parameter.data += shift * direction
            losses.append(training_loss(potential).item())
        parameter.data += step * direction
        rates.append([(gradient * direction).sum().item(), (losses[0] - losses[1]) / (2 * step)])
    assert_close(*np.transpose(rates), 1e-6)


def test_frozen_parameters_and_another_readout_get_plain_torchs_gradients():
    def gradients(kernels):
        network, graph = build(kernels, outputs=["charges"]).network, graph_of([ethanol()])
        for part in (network.embedding, network.readout, network.layers[0], network.layers[1].radial):
            part.requires_grad_(False)
        outputs, pair_gradients = network.with_pair_gradients(graph, None) or Potential(
            network, ELEMENTS, CUTOFF
        )._by_autograd(graph, None)
        loss = (outputs["charges"] - 1).square().sum() + pair_gradients.square().sum()
        return torch.autograd.grad(loss, [p for p in network.parameters() if p.requires_grad])

    for actual, expected in zip(gradients("fused"), gradients("torch"), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_dropped_prediction_frees_its_arrays_without_the_garbage_collector(training):
    def arrays():
        return sum(type(thing) is passes.Variable for thing in gc.get_objects())

    potential = build("fused").train(training)
    gc.collect()
    gc.disable()
    try:
        before, prediction = arrays(), predict(potential, ethanol())
        assert (arrays() > before) == training
        del prediction
        assert arrays() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("elements", [3, 89])
def test_the_default_form_is_small_for_few_elements_and_for_many(elements):
    def parameters(**changes):
        shape = ModelConfig().model_dump(include=set(SMALL)) | changes
        network = NequIP(chemical_symbols[1 : elements + 1], 5.0, **shape, average_neighbours=1, dtype=torch.float32)
        return sum(parameter.numel() for parameter in network.parameters())

    assert parameters() < 200_000 and parameters() < parameters(**AS_NEQUIP) / 2
    assert parameters(features=[128, 64, 32]) < 1_100_000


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
    network = build(layers=2, l_max=1, radial_hidden=[6], **AS_NEQUIP).network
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
    state = build(layers=2, l_max=1, radial_hidden=[6], features=[4, 3]).network.state_dict()
    assert state.keys() - network.state_dict().keys() == {"mixture"}
    names = [
        "mixture",
        "layers.0.mix_out.0e",
        "layers.0.mix_out.1o",
        "layers.1.radial.1",
        "layers.1.self_connection.0e",
    ]
    assert [state[name].shape for name in names] == [(4, 2), (4, 7), (4, 3), (6, 7), (2, 4, 4)]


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
@pytest.mark.full
def test_converted_weights_predict_what_nequip_predicts(layers, l_max, parity, radial_hidden):
    pytest.importorskip("nequip")
    from benchmarks.nequip_peer import build_peer, copy_weights, peer_batch

    changes = {"layers": layers, "l_max": l_max, "parity": parity, "radial_hidden": radial_hidden} | AS_NEQUIP
    peer, potential = build_peer(ELEMENTS, CUTOFF, **SMALL | changes), build(**changes)
    copy_weights(peer, potential.network)
    boxed = ethanol()
    boxed.set_cell([6.0, 7.0, 8.0])
    boxed.pbc = True
    expected = peer.eval()(peer_batch([crystal(), boxed], ELEMENTS, CUTOFF))
    for kernels in ("torch", "fused"):
        potential.network.use_kernels(kernels)
        actual = predict(potential, crystal(), boxed)
        assert_close(actual["energy"], expected["total_energy"].detach().flatten(), 1e-9)
        assert_close(actual["forces"], expected["forces"].detach(), 1e-9)
        assert_close(stress_matrix(actual), expected["stress"][0].detach(), 1e-9)
