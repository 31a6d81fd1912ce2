"""What each release stored still opens. Every folder in formats/ is a tiny run on synthetic data, stopped mid-epoch."""

import json
import shutil
from pathlib import Path

import ase.io
import pytest
from safetensors import safe_open

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.config.loading import default_values
from hvdtrain.models.saving import MODEL
from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.formats import Format
from hvdtrain.training import new_run, resumed_run
from hvdtrain.training.folder.files import RUN_FOLDER
from hvdtrain.training.folder.migrations import CHECKPOINT
from tests import harness


@pytest.fixture(params=sorted((Path(__file__).parent / "formats").iterdir()), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("kernels", ["torch", "fused"])
def test_the_model_predicts_what_it_did(expected, kernels):
    atoms = ase.io.read("frames.xyz", 0)
    atoms.calc = hvdtrain.Calculator("run/model.safetensors", "cpu", kernels)
    harness.assert_close([atoms.get_potential_energy(), atoms.get_forces()], [expected["energy"], expected["forces"]])


def test_the_run_resumes_to_the_result_that_it_would_have_had(expected, caplog):
    assert hvdtrain.train("run/config.yaml").state == "finished" and "Resuming after step" in caplog.text
    harness.assert_close([record["loss"] for record in harness.records(Path("run"))], expected["losses"])


def test_the_run_keeps_the_defaults_that_it_began_with(expected, monkeypatch):
    """The config holds only what differs from the stored defaults, and today's have changed."""
    stored = harness.last_checkpoint(Path("run"))
    config = {"output": "run", "data": {"train": "frames.xyz"}}
    for section, keys in stored["config"].items():
        for key, value in keys.items() if isinstance(keys, dict) else ():
            if (default_values() | stored["defaults"]).get(f"{section}.{key}", value) != value:
                config.setdefault(section, {})[key] = value
    changed = {"schedule.floor": 0.5, "training.ema_decay": 0.1, "loss.kind": "mae"}
    assert not any(key.split(".")[1] in config.get(key.split(".")[0], {}) for key in changed)
    for module in (new_run, resumed_run):
        monkeypatch.setattr(module, "default_values", lambda: default_values() | changed)
    config["training"].pop("max_time", None)
    hvdtrain.train(config | {"dtype": "float64", "device": "cpu"})
    harness.assert_close([record["loss"] for record in harness.records(Path("run"))], expected["losses"])
    hvdtrain.train(config | {"output": "new"})
    assert harness.last_checkpoint(Path("new"))["config"]["loss"]["kind"] == "mae"


def test_there_is_a_sample_of_every_version():
    runs = list((Path(__file__).parent / "formats").glob("*/run"))
    for kind, pattern in ((MODEL, "model.safetensors"), (CHECKPOINT, "checkpoints/*")):
        versions = {safe_open(path, "np").metadata()["version"] for run in runs for path in run.glob(pattern)}
        assert versions == {str(version + 1) for version in range(kind.version)}
    assert {harness.status(run)["version"] for run in runs} == set(range(1, RUN_FOLDER.version + 1))


def test_a_run_folder_of_a_later_release_is_refused(expected, capsys):
    Path("run/status.json").write_text('{"state": "stopped", "version": 99}')
    assert [main(["report", "run"]), main(["run/config.yaml"])] == [2, 2]
    assert capsys.readouterr().err.count("version 99") == 2


def test_files_of_a_later_release_or_with_a_flipped_bit_are_refused(expected):
    model = Path("run/model.safetensors")
    model.write_bytes(model.read_bytes()[:-1] + bytes([model.read_bytes()[-1] ^ 1]))
    with pytest.raises(InputError, match="checksum"):
        hvdtrain.Calculator(model)
    model.write_bytes(tensor_files.encode({}, Format(MODEL.name, (dict,) * 98)))
    with pytest.raises(InputError, match=r"version 99 .* Upgrade"):
        hvdtrain.Calculator(model)
    Path("run/checkpoints/step-999.safetensors").write_bytes(
        tensor_files.encode({}, Format(CHECKPOINT.name, (dict,) * 98))
    )
    with pytest.raises(InputError, match=r"version 99 .* Upgrade"):
        hvdtrain.train("run/config.yaml")
