"""A potential's terms: one of the test's own, and the repulsive core while the weights are being trained."""

import numpy as np
import pytest
import torch

from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models.nequip import NequIP
from hvdtrain.models.potential import Potential
from hvdtrain.models.repulsive_core import Crowding, RepulsiveCore
from hvdtrain.models.terms import Energies, Term

ELEMENTS = ["C", "O"]
CUTOFF = 3.5
SHAPE = {"layers": 2, "l_max": 1, "features": 4, "parity": False, "radial_hidden": [5]}
SPECIES = np.array([0, 1, 0, 1])
POSITIONS = np.array([[0.0, 0.0, 0.0], [0.8, 0.1, 0.0], [0.3, 1.3, 0.2], [-0.9, 0.4, 1.2]])  # all within the cutoff
STIFFNESS = 0.3  # eV/Å²


class Springs(Term):
    """A spring of length zero between all neighbours."""

    name = "springs"

    def applied(self, inner, graph, shares, scales):
        before = inner(graph, shares)
        vectors = graph.pair_vectors
        halves = STIFFNESS / 4 * vectors.square().sum(1)
        energies = before.of_atoms.index_add(0, graph.pair_index.flatten(), halves.repeat(2))
        gradients = STIFFNESS * vectors
        if shares is not None:
            gradients = gradients * shares[graph.pair_index].mean(0)[:, None]
        return Energies(energies, before.pair_gradients + gradients, before.outputs)


def graph_of(positions):
    pairs = find_pairs(positions, np.zeros((3, 3)), np.zeros(3, bool), CUTOFF)
    return Graph.join([SPECIES], [pairs], torch.float64)


def potential_with(terms, kernels="torch"):
    torch.manual_seed(0)
    network = NequIP(ELEMENTS, CUTOFF, **SHAPE, average_neighbours=3.0, dtype=torch.float64)
    network.use_kernels(kernels)
    return Potential(network, ELEMENTS, CUTOFF, terms).eval()


def acting_core():
    """Return a core that partly fades out the two closest atoms, whose distance is also below its floor."""
    core = RepulsiveCore(ELEMENTS, CUTOFF)
    graph = graph_of(POSITIONS)
    limit = Crowding(ELEMENTS, CUTOFF)(graph).max().item() / 2
    core.fit(dict.fromkeys(ELEMENTS, limit), {("C", "O"): 1.2})
    blend = core(graph)
    assert 0.1 < blend.trust.min() < 0.9
    assert not torch.equal(blend.vectors, graph.pair_vectors)
    return core


def numerical_forces(potential, step=1e-6):
    forces = []
    for shift in step * np.eye(POSITIONS.size).reshape(-1, *POSITIONS.shape):
        up, down = (potential(graph_of(POSITIONS + sign * shift))["energy"].item() for sign in (1, -1))
        forces.append((down - up) / (2 * step))
    return np.reshape(forces, POSITIONS.shape)


def test_a_new_term_adds_its_energy_and_its_forces():
    graph = graph_of(POSITIONS)
    without = potential_with([])(graph)
    with_springs = potential_with([Springs()])(graph)
    vectors = POSITIONS[None, :] - POSITIONS[:, None]
    assert (with_springs["energy"] - without["energy"]).item() == pytest.approx(STIFFNESS / 4 * (vectors**2).sum())
    np.testing.assert_allclose(with_springs["forces"] - without["forces"], STIFFNESS * vectors.sum(1), atol=1e-12)


@pytest.mark.parametrize("under_the_core", [False, True])
def test_forces_with_a_new_term_match_finite_differences(under_the_core):
    potential = potential_with([Springs(), acting_core()] if under_the_core else [Springs()])
    np.testing.assert_allclose(potential(graph_of(POSITIONS))["forces"], numerical_forces(potential), atol=1e-6)


@pytest.mark.parametrize("kernels", ["fused", "torch"])
def test_an_acting_core_gives_the_same_results_in_train_and_eval_mode(kernels):
    potential = potential_with([acting_core()], kernels)
    graph = graph_of(POSITIONS)
    evaluated = potential.eval()(graph)
    trained = potential.train()(graph)
    without_core = potential_with([], kernels)(graph)
    for name in ("energies", "forces"):
        torch.testing.assert_close(trained[name], evaluated[name], rtol=0, atol=1e-11)
        assert (evaluated[name] - without_core[name]).abs().max() > 1


@pytest.mark.parametrize("kernels", ["fused", "torch"])
def test_the_weight_gradient_of_a_force_loss_matches_finite_differences_inside_the_core(kernels):
    potential = potential_with([acting_core()], kernels).train()
    graph = graph_of(POSITIONS)
    # Labels near the prediction keep the wall's large forces out of the loss, and so out of its rounding error.
    labels = potential(graph)["forces"].detach() + torch.randn(POSITIONS.shape, dtype=torch.float64)

    def loss():
        return (potential(graph)["forces"] - labels).square().sum()

    loss().backward()
    step = 1e-5
    for name, weights in potential.named_parameters():
        direction = torch.randn_like(weights)
        start = weights.detach().clone()
        losses = []
        for sign in (1, -1, 0):
            with torch.no_grad():
                weights.copy_(start + sign * step * direction)
            losses.append(loss().item())
        slope = (losses[0] - losses[1]) / (2 * step)
        assert abs(slope) > 1e-6, name
        assert (weights.grad * direction).sum().item() == pytest.approx(slope, rel=1e-5, abs=1e-8), name
