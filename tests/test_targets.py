"""A label that is added to the table, and nowhere else, is read, learnt, scored, written and reported."""

import json

import ase.io
import numpy as np

from tests import harness, samples


def test_a_new_per_atom_label_is_trained_on(tmp_path):
    random = np.random.RandomState(0)
    frames = [samples.labelled(samples.crystal(random), random) for _ in range(20)]
    for atoms in frames[1:]:  # synthetic: gold draws charge from copper
        gold = atoms.symbols == "Au"
        atoms.arrays["REF_q"] = gold.mean() - gold
    data = {"train": str(samples.write(tmp_path / "a.xyz", frames)), "validation": "a.xyz", "test": []}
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
