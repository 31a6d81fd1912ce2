"""A label or an input that is added to its table, and nowhere else, reaches every place that needs it."""

import json

import ase.io
import numpy as np
import pytest
import torch

from hvdtrain.geometry.graph import Graph, Pairs
from hvdtrain.geometry.padding import Size, padded_graph
from hvdtrain.targets import HEAD, INPUTS, FrameInput
from tests import harness, samples


@pytest.mark.full
def test_a_new_per_atom_label_is_trained_on(tmp_path):
    random = np.random.RandomState(0)
    frames = [samples.labelled(samples.crystal(random), random) for _ in range(20)]
    for atoms in frames[1:]:  # synthetic: gold draws charge from copper
        gold = atoms.symbols == "Au"
        atoms.arrays["REF_q"] = gold.mean() - gold
    samples.write(tmp_path / "a.xyz", frames)
    for atoms in frames:  # the same structures, but no frame may be in two splits
        atoms.positions += 0.5
    data = {"train": str(samples.write(tmp_path / "moved.xyz", frames)), "validation": "a.xyz", "test": []}
    loss = {"energy": 0, "forces": 0, "stress": 0, "charges": 1}
    config = samples.config("", "run", data=data, loss=loss, training={"epochs": 20})
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    commands = [
        ["c.yaml", "training.max_time=0.001s"],
        ["c.yaml"],
        ["evaluate", "run", "a.xyz", "--predictions", "out.xyz"],
        ["report", "run"],
    ]
    job = harness.python_job(None, "tests.programs.new_label", *map(json.dumps, commands), cwd=tmp_path).finish()
    assert "charges from REF_q" in job.stdout and "Worst frames by charges" in job.stdout

    labels = np.concatenate([atoms.arrays["REF_q"] for atoms in frames[1:]])
    written = ase.io.read(tmp_path / "out.xyz", ":")
    assert "label_charges" not in written[0].arrays
    np.testing.assert_allclose(np.concatenate([a.arrays["label_charges"] for a in written[1:]]), labels, atol=1e-8)
    rmse = np.sqrt(np.mean((np.concatenate([atoms.get_charges() for atoms in written[1:]]) - labels) ** 2))
    best = min(harness.records(tmp_path / "run", "validation"), key=lambda record: record["loss"])
    harness.assert_close([best["charges_rmse"], best["loss"]], [rmse, rmse**2])
    assert rmse < labels.std() / 4 and best["elements"]["Au"]["charges_mae"] > 0
    assert "charges RMSE" in (tmp_path / "run/report.html").read_text()


MULTIPLICITY = FrameInput("multiplicity", default=1)


def dimer_and_trimer(inputs):
    pairs = Pairs(np.array([[0, 1]]), np.ones((1, 3)))
    return Graph.join([np.zeros(2), np.zeros(3)], [pairs, pairs], torch.float64, inputs)


@pytest.fixture
def second_input():
    INPUTS.append(MULTIPLICITY)
    yield
    INPUTS.remove(MULTIPLICITY)


def test_a_second_input_survives_mapping_and_padding_and_reaches_the_atoms(second_input):
    graph = dimer_and_trimer({HEAD: [2, 1], MULTIPLICITY: [3, 4]})
    assert graph.input_by_atom(MULTIPLICITY).tolist() == [3, 3, 4, 4, 4]
    assert graph.map(lambda tensor: tensor.to("meta")).inputs[MULTIPLICITY].is_meta

    padded = padded_graph(graph, Size(pairs=4, atoms=7, frames=4, species=1), cutoff=3.0).map(torch.clone)
    assert padded.inputs[MULTIPLICITY].tolist() == [3, 4, 1, 1]
    assert padded.input_by_atom(MULTIPLICITY).tolist() == [3, 3, 4, 4, 4, 1, 1]
    assert padded.atom_heads.tolist() == [2, 2, 1, 1, 1, 0, 0]
    assert dimer_and_trimer({}).input_by_atom(MULTIPLICITY).tolist() == [1] * 5


def test_an_input_that_is_not_in_the_table_is_refused():
    with pytest.raises(ValueError, match=r"multiplicity.* is not in hvdtrain\.targets\.INPUTS"):
        dimer_and_trimer({MULTIPLICITY: [3, 4]})
