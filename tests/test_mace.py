"""MACE's contraction against a count of invariants, and its kernels against plain torch. The tests of importing
compare whole models with mace-torch."""

import json
from collections import Counter
from itertools import combinations_with_replacement

import pytest
import torch

import hvdtrain
from hvdtrain.kernels.couplings import independent_couplings
from hvdtrain.models.mace import Mace
from hvdtrain.models.potential import Potential
from tests import harness, samples
from tests.test_nequip import CUTOFF, ELEMENTS, assert_close, training_gradients

SHAPE = {"layers": 2, "l_max": 1, "features": 4, "radial_hidden": [5], "radial_basis": 4, "radial_knots": 8}
MACE = SHAPE | {"name": "mace", "cutoff": CUTOFF, "options": {"max_ell": 2}}
MPA_0 = {"max_ell": 2, "density": True, "agnesi": True}


@pytest.mark.parametrize(("l_max", "correlation"), [(3, 3), (2, 4), (1, 2), (0, 3)])
def test_there_is_one_coupling_for_each_symmetric_product_of_that_degree(l_max, correlation):
    """A space holds degree L as often as it has more states with m = L than with m = L + 1."""
    states = [(degree, m) for degree in range(l_max + 1) for m in range(-degree, degree + 1)]
    products = (p for count in range(1, correlation + 1) for p in combinations_with_replacement(states, count))
    counts = Counter((sum(degree for degree, _ in p) % 2, sum(m for _, m in p)) for p in products)
    for degree in range(3):
        expected = counts[degree % 2, degree] - counts[degree % 2, degree + 1]
        assert len(independent_couplings(l_max, correlation, degree)) == expected


def test_the_couplings_that_saved_weights_refer_to_stay_as_they_are():
    assert [(c.first, *(step[1:] for step in c.steps)) for c in independent_couplings(2, 3, 1)] == [
        (1,),
        (0, (1, 1)),
        (1, (2, 1)),
        (0, (0, 0), (1, 1)),
        (0, (1, 1), (2, 1)),
        (1, (1, 0), (1, 1)),
        (1, (2, 1), (2, 1)),
        (1, (2, 2), (2, 1)),
    ]


@pytest.mark.parametrize(
    "changes",
    [
        {"max_ell": 2},
        MPA_0 | {"radial_knots": None},
        {"layers": 3, "l_max": 2, "max_ell": 1, "correlation": 1, "first_self_connection": True, "density": True},
    ],
)
def test_fused_kernels_give_plain_torchs_parameter_gradients(changes):
    def gradients(kernels):
        torch.manual_seed(0)
        network = Mace(ELEMENTS, CUTOFF, **SHAPE | changes, average_neighbours=2.0, dtype=torch.float64)
        network.use_kernels(kernels)
        return torch.cat([part.flatten() for part in training_gradients(Potential(network, ELEMENTS, CUTOFF))])

    assert_close(gradients("fused"), gradients("torch"), 1e-12)


@pytest.mark.full
def test_it_learns_and_gives_the_same_run_on_1_and_2_ranks(sample_data, tmp_path):
    # With one edge at most, a frame without edges goes alone.
    sections = {"model": MACE, "optimizer": {"lr": 0.01}, "training": {"max_edges": 1}}
    (tmp_path / "c.yaml").write_text(json.dumps(samples.config(sample_data, tmp_path / "two", **sections)))
    job = harness.python_job(2, "hvdtrain", tmp_path / "c.yaml")
    hvdtrain.train(samples.config(sample_data, tmp_path / "one", **sections))
    job.finish()
    harness.assert_same_run(tmp_path / "two", tmp_path / "one")
    losses = [record["loss"] for record in harness.records(tmp_path / "two", "train")]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"options": {"agnesi": True}}, "Set model.radial_knots: null"),
        ({"options": {"corelation": 2}}, "has no 'corelation'. Valid: correlation"),
        ({"options": {"max_ell": 7}}, "model.options.max_ell must be less than or equal to 3, but is 7"),
        ({"name": "nequip", "options": {"paths": [[0, 0, 0], [0, 1, 2]]}}, "no degree of a path may exceed"),
        ({"name": "nequip", "options": {"xplor_start": 9.0}}, "must be below model.cutoff"),
    ],
)
def test_options_that_cannot_work_are_refused_with_their_cure(sample_data, tmp_path, model, message):
    with pytest.raises(hvdtrain.InputError, match=message):
        hvdtrain.train(samples.config(sample_data, tmp_path / "run", model=MACE | model))
