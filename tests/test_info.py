"""`hvdtrain info`, and the origin that models record."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pytest

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.models.saving import SavedModel
from tests import harness, samples


def info(model, capsys):
    capsys.readouterr()
    assert main(["info", str(model), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert main(["info", str(model)]) == 0
    return facts, capsys.readouterr().out


def test_a_model_records_its_files_its_errors_and_the_model_that_it_started_from(
    unbroken, sample_data, tmp_path, capsys
):
    first, text = info(unbroken, capsys)
    sha256 = hashlib.sha256((sample_data / "train.xyz").read_bytes()).hexdigest()
    assert first["origin"]["training_files"] == [{"file": "train.xyz", "frames": 23, "sha256": sha256}]
    best = min(harness.records(unbroken, "validation"), key=lambda record: record["loss"])
    assert first["origin"]["validation"] == {key: best[key] for key in first["origin"]["validation"]}
    assert f"forces {1000 * best['forces_rmse']:.2f}" in text and "Elements (3): Li Cu Au" in text
    assert first["parameters"] == sum(
        tensor.numel() for tensor in harness.last_checkpoint(unbroken)["ema"]["average"].values()
    )

    imported = {"source": "SevenNet", "file": "a.pth", "sha256": "12ab", "imported_with": "0.2.0"}
    replace(SavedModel.read(unbroken), origin=imported).write(base := tmp_path / "base.safetensors")
    config = samples.config(sample_data, tmp_path / "run", model={"init_from": str(base)}, training={"epochs": 1})
    second, text = info(hvdtrain.train(config).model, capsys)
    assert second["origin"]["started_from"] == {"file": "base.safetensors", "origin": imported}
    assert f"hvdtrain {hvdtrain.__version__}" in text and "Imported from SevenNet: a.pth, sha256 12ab" in text
    assert harness.last_checkpoint(tmp_path / "run")["config"]["data"]["reference_energies"] == "fit"


@pytest.mark.parametrize("folder", sorted((Path(__file__).parent / "formats").iterdir()), ids=lambda path: path.name)
def test_models_of_every_version(folder, capsys):
    facts, text = info(folder / "run", capsys)
    assert facts["heads"] == ["default"] and f"{facts['parameters']:,} parameters" in text
    assert ("not recorded" in text) == (folder.name[:2] in ("v1", "v2"))


def test_an_imported_model_names_the_version_that_wrote_it(unbroken, tmp_path, capsys):
    origin = {"source": "SevenNet", "source_version": "0.11.2", "file": "a.pth", "sha256": "12ab"}
    replace(SavedModel.read(unbroken), origin=origin).write(tmp_path / "a.safetensors")
    facts, text = info(tmp_path / "a.safetensors", capsys)
    assert facts["origin"] == origin
    assert "Imported from SevenNet 0.11.2: a.pth, sha256 12ab" in text
