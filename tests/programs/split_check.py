"""Fails unless each awkward structure, split over the ranks, gives what one process gives for it."""

import numpy as np
import torch

from hvdtrain.config.loading import load_config
from hvdtrain.geometry.graph import Graph
from hvdtrain.geometry.halo import Halo, OwnAtoms, agreed_regions
from hvdtrain.geometry.neighbours import find_pairs
from hvdtrain.models import splitting
from hvdtrain.models.recipe import Recipe, select_kernels
from hvdtrain.targets import CHARGE, HEAD, SPIN
from tests import samples
from tests.split_samples import awkward_structures
from tests.test_mace import MACE, MPA_0

CUTOFF = 3.5
INPUTS = {HEAD: [1], CHARGE: [-1], SPIN: [2]}
MODELS = [samples.TINY_MODEL | {"layers": 3}, MACE | {"radial_knots": None, "zbl": True, "options": MPA_0}]


def results(potential, prediction):
    """The prediction, and the flat gradient of a loss in which all of it takes part."""
    loss = sum((values - 0.3).square().sum() for name, values in prediction.items() if name != "energies")
    gradients = torch.autograd.grad(loss, list(potential.parameters()), materialize_grads=True)
    return {name: values.detach() for name, values in prediction.items()}, torch.cat([g.flatten() for g in gradients])


def compare(potential, atoms, ranks):
    geometry = (atoms.positions, atoms.cell.array, atoms.pbc)
    species = np.where(atoms.numbers == 79, 1, 0)
    volumes = torch.tensor([50.0], dtype=torch.float64)
    graph = Graph.join([species], [find_pairs(*geometry, CUTOFF)], torch.float64, INPUTS)
    expected = results(potential.train(), potential(graph, volumes, virials=True))

    compact = agreed_regions(*geometry, CUTOFF, ranks)
    for indices in (compact, np.arange(len(atoms))[ranks.rank :: ranks.size]):
        part = OwnAtoms(atoms.positions[indices], species[indices], indices)
        graph = Halo(CUTOFF, ranks).graph(part, *geometry[1:], torch.float64, INPUTS)
        if indices is compact:
            prediction = splitting.joined(potential.train()(graph, volumes, virials=True), graph, ranks)
            prediction, gradient = results(potential, prediction)
            torch.testing.assert_close((prediction, ranks.sum(gradient)), expected, rtol=1e-10, atol=1e-10)
        else:  # as in LAMMPS, which may divide the atoms in any way
            local = splitting.of_own_atoms(potential.eval()(graph, volumes, virials=True), graph)
            local = {name: rows if splitting.is_per_atom(name) else ranks.sum(rows) for name, rows in local.items()}
            rows = {
                name: values[indices] if splitting.is_per_atom(name) else values for name, values in expected[0].items()
            }
            torch.testing.assert_close(local, rows, rtol=1e-10, atol=1e-10)


def check(ranks):
    count = 0
    for model in MODELS:
        config = load_config({"output": "-", "data": {"train": "-"}, "dtype": "float64", "model": model})
        recipe = Recipe.from_config(config, ["Cu", "Au"], 3.0, heads=["a", "b"])
        potential = recipe.with_states({"a": [[0, 1]], "b": [[0, 1], [-1, 2]]}).build()
        potential.states.energies[1, 0] = 2.5
        potential.network.state_embedding.rows.data[0] = 0.3
        potential.scale[1] = 0.7
        for kernels in ("torch", "fused"):
            select_kernels(potential, kernels)
            for atoms in awkward_structures().values():
                compare(potential, atoms, ranks)
                count += 1
    return count
