"""A neighbour list that is reused gives what a fresh one gives."""

from unittest import mock

import numpy as np
import pytest
import vesin

import hvdtrain
from hvdtrain.geometry import neighbours, verlet
from hvdtrain.geometry.graph import Pairs
from hvdtrain.geometry.neighbours import find_pairs
from tests import harness, samples

CUTOFF = 3.5


@pytest.fixture
def searches():
    with mock.patch.object(verlet, "find_pairs", side_effect=find_pairs) as spy:
        yield lambda: [call.args[3] for call in spy.call_args_list]


def described(pairs):
    """Whatever the order and direction of the pairs."""
    edges = np.concatenate([np.c_[pairs.atoms, pairs.vectors], np.c_[pairs.atoms[:, ::-1], -pairs.vectors]])
    return edges[np.lexsort(edges.round(6).T)]


@pytest.mark.parametrize("pbc", [(1, 1, 1), (1, 0, 1), (0, 0, 0)])
@pytest.mark.parametrize("change", ["move", "wrap", "squeeze", "shear the cell alone"])
def test_a_reused_list_has_the_pairs_of_a_fresh_one(searches, pbc, change):
    random, reused = np.random.RandomState(0), verlet.VerletList(CUTOFF)
    atoms = samples.crystal(random, (2, 2, 1))
    atoms.pbc, velocities = pbc, random.normal(0, 0.02, (len(atoms), 3))
    for _ in range(40):
        if change == "squeeze":
            atoms.set_cell(atoms.cell @ np.diag([0.98, 1.005, 0.99]), scale_atoms=True)
        elif change == "shear the cell alone":
            atoms.cell[0] += [-0.02, 0.04, 0.03]
        else:
            atoms.positions += velocities
        if change == "wrap":
            atoms.wrap()
        structure = atoms.positions, atoms.cell.array, atoms.pbc
        actual, expected = described(reused.pairs(*structure)), described(find_pairs(*structure, CUTOFF))
        np.testing.assert_allclose(actual, expected, atol=1e-12)
    assert len(searches()) < 12


def test_unrelated_structures_are_searched_without_a_skin(searches):
    random, reused = np.random.RandomState(0), verlet.VerletList(CUTOFF)
    for repeats in (1, 2, 2, 3):
        atoms = samples.crystal(random, (repeats, 1, 1))
        reused.pairs(random.permutation(atoms.positions), atoms.cell.array, atoms.pbc)
    assert searches() == [CUTOFF] * 4


def test_several_threads_find_the_same_pairs():
    atoms = samples.crystal(np.random.RandomState(0), (4, 4, 4))
    one, two = (find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, CUTOFF, threads) for threads in (1, 2))
    np.testing.assert_allclose(described(two), described(one), atol=1e-12)


def test_a_calculator_follows_changed_atoms_and_keeps_no_graph(unbroken, searches):
    calculator, atoms = hvdtrain.Calculator(unbroken, "cpu"), samples.crystal(np.random.RandomState(0), (2, 1, 1))
    fresh, seen = hvdtrain.Calculator(unbroken, "cpu"), []
    calculator._model.potential.register_forward_hook(lambda _, inputs, outputs: seen.append((inputs[0], outputs)))
    changes = {3: lambda: atoms.numbers.fill(29), 4: lambda: atoms.set_pbc([1, 1, 0]), 7: atoms.pop}
    for step in range(10):
        changes.get(step, lambda step=step: atoms.rattle(0.01, step))()
        calculator.get_forces(atoms)
        fresh._start()
        fresh.calculate(atoms)
        harness.assert_close(calculator.results, fresh.results, 1e-12)
    assert CUTOFF + verlet.SKIN in searches() and len(searches()) < 20
    assert all(graph.pair_vectors.norm(dim=1).max() < CUTOFF for graph, _ in seen)
    assert not any(values.requires_grad for _, outputs in seen for values in outputs.values())


@pytest.mark.parametrize("pbc", [(1, 1, 1), (1, 1, 0), (0, 1, 0), (0, 0, 0)])
@pytest.mark.parametrize("thickness", [2.2, 3000])
def test_a_structure_that_is_mostly_vacuum_gets_a_tree_and_the_same_pairs(pbc, thickness):
    """A cluster lies across the corner of a sheared cell, and a gas fills the rest."""
    random = np.random.RandomState(0)
    cell = np.array([[thickness, 0, 0], [thickness / 3, 9000, 0], [1, 900, 9000]])
    cluster = random.uniform(-12, 12, (1000, 3)) * [1, 2, 2]
    positions, pbc = np.vstack([cluster, random.uniform(-1, 2, (50, 3)) @ cell]), np.array(pbc, bool)
    with mock.patch.object(neighbours, "find_sparse_pairs", side_effect=neighbours.find_sparse_pairs) as tree:
        ours = find_pairs(positions, cell, pbc, CUTOFF)
    theirs = vesin.NeighborList(cutoff=CUTOFF, full_list=False).compute(positions, cell, pbc, "PD")
    assert tree.called and len(ours.atoms) > 1000
    np.testing.assert_allclose(described(ours), described(Pairs(*theirs)), atol=1e-9)
