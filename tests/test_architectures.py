"""Every kind of model passes the one suite, and the suite fails for a model that is wrong."""

import pytest
import torch

import hvdtrain
from hvdtrain.testing import ArchitectureTests
from tests.programs import own_models
from tests.test_mace import MACE, MPA_0

NEQUIP = {"cutoff": 3.5, "layers": 3, "l_max": 2, "features": 4, "parity": True, "radial_hidden": [6, 5]}
TINY = {"cutoff": 3.5, "kernels": "fused"}
FACTORY = {"name": "tests.programs.own_models:PairNetwork", "cutoff": 3.5}


class TestNequIP(ArchitectureTests):
    model = NEQUIP | {"kernels": "torch", "zbl": True}


class TestFusedNequIP(ArchitectureTests):
    model = NEQUIP | {"kernels": "fused"}


class TestFusedNequIPWithWidthsPerDegree(ArchitectureTests):
    model = NEQUIP | {"kernels": "fused", "features": [6, 3, 5], "radial_knots": 9}


class TestFusedNequIPInNequipsForm(ArchitectureTests):
    model = NEQUIP | {"kernels": "fused", "radial_knots": None, "self_connections": None}


class TestTheDefaultForm(ArchitectureTests):
    model = TINY | {"features": 4, "radial_hidden": [6, 5]}


class TestProductsOfThreeWithWidthsPerDegree(ArchitectureTests):
    model = TINY | {"layers": 2, "features": [4, 2], "products": 3, "first_l_max": 2, "radial_hidden": []}


class TestFactory(ArchitectureTests):
    model = FACTORY


class TestMace(ArchitectureTests):
    model = MACE | {"kernels": "fused"}


class TestMaceWithTheBlocksOfMpa0(ArchitectureTests):
    model = MACE | {"kernels": "fused", "radial_knots": None, "zbl": True, "options": MPA_0}


class Flawed(own_models.PairNetwork):
    def __init__(self, elements, cutoff, flaw):
        super().__init__(elements, cutoff)
        self.flaw, self.unsaved = flaw, torch.rand(())

    def forward(self, graph):
        vectors, energies = graph.edge_vectors, super().forward(graph)

        def by_atom(values):
            return torch.zeros_like(energies).index_add(0, graph.edge_index[1], values)

        flaws = {
            "rotation_and_mirror_image": lambda: by_atom(vectors[:, 0] ** 2),
            "translation_and_the_order_of_atoms": lambda: torch.arange(len(energies)),
            "forces_and_stress_match_finite_differences": lambda: energies.detach(),
            "energy_and_forces_are_smooth_at_the_cutoff": lambda: by_atom(1e-2 * (self.cutoff - vectors.norm(dim=1))),
            "size_consistency": lambda: 1 / torch.bincount(graph.batch)[graph.batch],
            "frames_in_a_batch_do_not_affect_each_other": lambda: energies.mean(),
            "save_and_load": lambda: self.unsaved,
        }
        return energies + flaws[self.flaw]()


@pytest.mark.parametrize("name", [name.removeprefix("test_") for name in vars(ArchitectureTests) if "test_" in name])
def test_each_test_of_the_suite_finds_its_flaw(name):
    class Suite(ArchitectureTests):
        model = FACTORY | {"name": "tests.test_architectures:Flawed", "options": {"flaw": name}}

    with pytest.raises(AssertionError, match="Wrong"):
        getattr(Suite(), f"test_{name}")()


def test_fused_kernels_are_refused_for_a_model_that_has_none(sample_data, tmp_path):
    with pytest.raises(hvdtrain.InputError, match=r"PairNetwork\) has no fused kernels"):
        hvdtrain.train(own_models.config(sample_data, tmp_path / "run"), ["model.kernels=fused"])
    assert not (tmp_path / "run").exists()
