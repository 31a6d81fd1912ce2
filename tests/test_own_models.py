"""Other people's models in our trainer: factories and batch normalisation."""

import json
import sys

import ase.io
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.distributed import batchnorm
from tests import harness, samples
from tests.programs import own_models


def with_dropout(elements, cutoff):
    network = own_models.PairNetwork(elements, cutoff)
    network.edge_norm = torch.nn.Dropout(0.1)
    return network


@pytest.fixture(scope="module")
def three_ranks(sample_data, tmp_path_factory):
    output = tmp_path_factory.mktemp("own")
    harness.python_job(3, "tests.programs.own_models", sample_data, output).finish()
    return output


@pytest.mark.parametrize("name", own_models.SHARDS)
def test_synchronised_batch_norm_equals_torchs_on_one_process(three_ranks, name):
    alone = own_models.normalise(slice(None))
    for rank, rows in enumerate(own_models.SHARDS[name]):
        expected = alone | {"slopes": alone["slopes"][rows or slice(0)]}
        harness.assert_close(load_file(three_ranks / f"{name}.{rank}"), expected, 1e-10)


def test_force_training_with_batch_norm_and_an_empty_rank_equals_one_process(three_ranks, sample_data, tmp_path):
    hvdtrain.train(own_models.config(sample_data, tmp_path, norm={}))
    assert harness.last_checkpoint(tmp_path)["weights"]["network.atom_norm.num_batches_tracked"] == 32
    harness.assert_same_run(three_ranks / "run", tmp_path)


@pytest.mark.parametrize(
    ("options", "override", "message"),
    [
        ({"norm": {}}, "training.max_edges=100", "max_edges cannot be used with the batch normalisation in edge_norm"),
        ({"norm": {"track_running_stats": False}}, "seed=0", "has no running statistics"),
        ({"shape": [-1, 1]}, "seed=0", r"returned shape \(\d+, 1\) .* one energy per atom"),
        ({"depth": 3}, "seed=0", "unexpected keyword argument 'depth'. Check model.options"),
        ({}, "model.layers=7", "model.layers has no effect"),
        ({}, "model.name=tests.test_own_models:with_dropout", "has dropout in edge_norm"),
        ({}, "model.name=nowhere:build", "No module named 'nowhere'"),
        ({}, "model.name=json:build", "has no function or class build"),
        ({}, "model.name=operator:is_", "returned a bool. It must return a torch.nn.Module"),
        ({}, "model.name=my_model", "package.module:factory"),
    ],
)
def test_refusals(sample_data, tmp_path, options, override, message):
    with pytest.raises(InputError, match=message):
        hvdtrain.train(own_models.config(sample_data, tmp_path, **options), [override])


def test_a_batch_norm_that_cannot_be_synchronised_is_refused():
    from e3nn.nn import BatchNorm

    with pytest.raises(InputError, match=r"0 \(BatchNorm\) takes statistics over the batch in its own way"):
        batchnorm.synchronise(None, torch.nn.Sequential(BatchNorm("2x0e")))


def test_a_module_in_the_working_directory_is_only_imported_with_consent(sample_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    (tmp_path / "mine.py").write_text("from tests.programs.own_models import PairNetwork as build\n")
    model = hvdtrain.train(own_models.config(sample_data, "run", width=3), ["model.name=mine:build"]).model
    del sys.modules["mine"]
    command = ["evaluate", str(model), str(sample_data / "one.xyz"), "--json"]
    assert main(command) == 2 and "--trust-code" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"mine:build .*trust_code=True"):
        hvdtrain.Calculator(model)
    assert "mine" not in sys.modules

    assert main([*command, "--trust-code"]) == 0
    atoms = ase.io.read(sample_data / "one.xyz")
    errors = hvdtrain.Calculator(model, trust_code=True).get_forces(atoms) - atoms.get_forces()
    rmse = [json.loads(capsys.readouterr().out)["forces_rmse"], harness.records(model.parent, "test")[0]["forces_rmse"]]
    assert rmse == pytest.approx([np.sqrt((errors**2).mean())] * 2)


def test_both_versions_of_e3nn_make_the_same_new_model_and_a_saved_one_needs_neither(
    mace_python, sample_data, tmp_path
):
    """Their coefficients differ in sign for paths such as 2 × 1 → 2, which need both parities."""
    sections = {"model": {"l_max": 2, "layers": 4, "parity": True, "kernels": "torch"}, "training": {"epochs": 1}}
    here = hvdtrain.train(samples.config(sample_data, tmp_path / "here", **sections)).model
    code = (
        "import json, sys, hvdtrain\n"
        "hvdtrain.Calculator(sys.argv[1], 'cpu', 'torch'); assert 'e3nn' not in sys.modules\n"
        "hvdtrain.train(json.loads(sys.argv[2])); assert sys.modules['e3nn'].__version__ == '0.4.4'"
    )
    there = json.dumps(samples.config(sample_data, tmp_path / "there", **sections))
    harness.Job(None, mace_python, "-c", code, here, there).finish()
    harness.assert_same_run(tmp_path / "there", tmp_path / "here", 1e-12)
