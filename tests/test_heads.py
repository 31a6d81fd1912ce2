"""Models with several heads, against NumPy."""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.formats import Format
from hvdtrain.training.folder.migrations import CHECKPOINT
from tests import harness, samples
from tests.data_tools import load

ODD = "r2<b>scan"  # must stay text in the report
HEADS = ["pbe", ODD]


def frames_of(head, count, seed, shift=0.0, factor=1.0):
    random = np.random.RandomState(seed)
    frames = [samples.labelled(samples.crystal(random, (1 + n % 2, 1, 1)), random) for n in range(count)]
    for atoms in frames:
        atoms.info["energy"] += shift * len(atoms)
        atoms.arrays["forces"] *= factor
        atoms.info |= {"head": head} if head else {}
    return frames


def lone(symbol, energy, **info):
    return Atoms(symbol, info={"energy": energy, "config_type": "IsolatedAtom"} | info)


def config_of(folder, output, **data):
    data = {"train": f"{folder}/train-*.xyz", "validation": f"{folder}/valid-*.xyz", "test": []} | data
    data["per_file"] = {"*-b.xyz": {"head": ODD}}
    return samples.config(folder, output, data=data, loss={"stress": 0}, training={"epochs": 2})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The files `a` name their head. So do the files `b`, but data.per_file overrules that."""
    folder = tmp_path_factory.mktemp("heads")
    samples.write(folder / "train-a.xyz", frames_of("pbe", 6, 0))
    samples.write(folder / "train-b.xyz", [lone("Cu", -101.0), lone("Au", -102.0), *frames_of("pbe", 5, 1, -100, 3)])
    samples.write(folder / "valid-a.xyz", frames_of("pbe", 3, 2))
    samples.write(folder / "valid-b.xyz", frames_of(None, 2, 3, -100, 3))
    return hvdtrain.train(config_of(folder, folder / "run")).model.parent


def numpy_errors(run, *heads_and_files):
    energy, forces = [], []
    for head, name in heads_and_files:
        calculator = hvdtrain.Calculator(run, "cpu", head=head)
        for atoms in ase.io.read(run.parent / name, ":"):
            energy.append((calculator.get_potential_energy(atoms) - atoms.get_potential_energy()) / len(atoms))
            forces += list(calculator.get_forces(atoms) - atoms.get_forces())
    return {"frames": len(energy), "energy_mae": np.abs(energy).mean(), "forces_rmse": np.square(forces).mean() ** 0.5}


def assert_has(record, expected):
    harness.assert_close({key: record[key] for key in expected}, expected)


def test_each_head_has_its_own_scale_reference_energies_and_readout(run):
    model, (a, b) = SavedModel.read(run), (ase.io.read(run.parent / f"train-{n}.xyz", ":") for n in "ab")
    assert model.recipe.heads == HEADS
    scales = [np.square(np.vstack([atoms.get_forces() for atoms in level])).mean() ** 0.5 for level in (a, b[2:])]
    harness.assert_close(model.weights["scale"], np.array(scales))
    fractions = [[(atoms.symbols == symbol).mean() for symbol in ("Cu", "Au")] for atoms in a]
    fitted = np.linalg.lstsq(fractions, [atoms.get_potential_energy() / len(atoms) for atoms in a])[0]
    harness.assert_close(model.weights["reference_energies"], np.array([fitted, [-101, -102]]))
    first, second = (
        hvdtrain.Calculator(run, "cpu", head=h).get_forces(a[0]) / s for h, s in zip(HEADS, scales, strict=True)
    )
    assert np.abs(first - second).max() > 1e-3


def test_the_metrics_of_mixed_batches_equal_those_of_each_heads_calculator(run, capsys):
    record, pairs = min(harness.records(run, "validation"), key=lambda r: r["loss"]), zip(HEADS, "ab", strict=True)
    files = [(head, f"valid-{name}.xyz") for head, name in pairs]
    assert main(["evaluate", str(run), f"{run.parent}/valid-*.xyz", "--json"]) == 0
    for found in (record, json.loads(capsys.readouterr().out)):
        assert_has(found, numpy_errors(run, *files))
        for head, name in files:
            assert_has(found["heads"][head], numpy_errors(run, (head, name)))
    assert {head: errors["frames"] for head, errors in harness.records(run)[0]["heads"].items()} == {"pbe": 6, ODD: 5}


def test_one_head_has_no_metrics_of_its_own_and_evaluates_frames_of_another_if_asked(unbroken, run, caplog, capsys):
    assert not any("heads" in record for record in harness.records(unbroken))
    assert main(["evaluate", str(unbroken), str(run.parent / "valid-a.xyz")]) == 2
    assert "has the head 'pbe', but the model has only default" in capsys.readouterr().err
    assert main(["evaluate", str(unbroken), str(run.parent / "valid-a.xyz"), "--head", "Default"]) == 0
    assert "Frames of the head pbe are evaluated with the head default" in caplog.text


@pytest.mark.full
def test_commands_take_a_head(run, capsys):
    assert main(["evaluate", str(run), str(run.parent / "valid-a.xyz"), "--json", "--head", ODD]) == 0
    assert_has(json.loads(capsys.readouterr().out), numpy_errors(run, (ODD, "valid-a.xyz")))

    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "<h2>Head r2&lt;b&gt;scan</h2>" in page and ODD not in page
    capsys.readouterr()
    assert main(["check", str(run / "config.yaml"), "--json"]) == 0
    train = json.loads(capsys.readouterr().out)["train"]
    assert train["heads"] == {"pbe": 6, ODD: 5}
    assert train["references_by_head"][ODD]["reference_energies"] == {"Cu": -101, "Au": -102}


def test_heads_that_the_model_lacks_are_refused(run, tmp_path, capsys):
    with pytest.raises(InputError, match=r"no head 'hse'. Choose from pbe, r2"):
        hvdtrain.Calculator(run, head="hse")
    other = samples.write(tmp_path / "other.xyz", [*frames_of("pbe", 1, 0), *frames_of("hse", 1, 0)])
    assert main(["evaluate", str(run), str(other)]) == 2
    assert "other.xyz, frame 1 has the head 'hse'" in capsys.readouterr().err
    unnamed = samples.write(tmp_path / "unnamed.xyz", frames_of(None, 1, 0))
    for data, message in [
        ({"validation": str(other)}, r"other.xyz, frame 1 has the head 'hse'.*data.per_file"),
        ({"test": str(unnamed)}, "unnamed.xyz, frame 0 names no head"),
        ({"reference_energies": {"Cu": -1}}, "under each head's name"),
        ({"reference_energies": {"hse": {"Cu": -1}}}, "names the head 'hse'"),
        (
            {"reference_energies": str(samples.write(tmp_path / "e0.xyz", [lone("Cu", -1)]))},
            "e0.xyz, frame 0 is an iso",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            hvdtrain.train(config_of(run.parent, tmp_path / "run", **data))
    with pytest.raises(InputError, match=r"data.per_file now reads .*'head': 'hse'"):
        hvdtrain.train(run / "config.yaml", ["data.per_file={'*-b.xyz': {head: hse}}"])


def test_reference_energies_by_head_and_a_split_that_keeps_each_head(tmp_path):
    frames = [*frames_of("a", 8, 0), samples.labelled(samples.dimer(2.4, "Cu2"), np.random.RandomState(0))]
    path = samples.write(tmp_path / "a.xyz", [*frames, lone("Cu", -7.0)])
    dataset = load(path, reference_energies={"a": {"Cu": -1, 79: -2}})
    assert [dataset.statistics.reference_energies(head) for head in ("default", "a")] == [[-7, -2], [-1, -2]]
    for seed in range(10):
        assert list(load(path, validation=0.8, split_seed=seed).train.by_head()) == ["default", "a"]


def test_with_one_head_frames_need_not_name_it(tmp_path):
    train = samples.write(tmp_path / "a.xyz", [lone("Cu", -7.0), *frames_of("pbe", 4, 0)])
    dataset = load(train, validation=str(samples.write(tmp_path / "b.xyz", frames_of(None, 2, 1))))
    assert list(dataset.validation.by_head()) == ["pbe"] and dataset.statistics.reference_energies("pbe")[0] == -7


def test_a_run_from_before_heads_goes_on_ignoring_the_key(tmp_path, monkeypatch, caplog):
    """The stored run of version 2, as if its frames had always had the key."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "formats/v2", tmp_path / "stored"))
    lines = Path("frames.xyz").read_text().split("\n")
    for count, place in enumerate(n for n, line in enumerate(lines) if "Properties=" in line):
        lines[place] += f" head={'ab'[count % 2]}"
    Path("frames.xyz").write_text("\n".join(lines))
    (path,), version_2 = Path("run/checkpoints").iterdir(), Format(CHECKPOINT.name, (dict,))
    state = tensor_files.decode(path.read_bytes(), version_2)
    for split in state["data"].values():
        split["digest"] = load("frames.xyz").train.store.digest
    path.write_bytes(tensor_files.encode(state, version_2))
    assert SavedModel.read(hvdtrain.train("run/config.yaml").model).recipe.heads == ["default"]
    losses = json.loads(Path("expected.json").read_text())["losses"]
    harness.assert_close([record["loss"] for record in harness.records(Path("run"))], losses)
    assert "differ in their `head` key (a, b)" in caplog.text
