"""What each release stored still opens. Every folder in formats/ is a tiny run on synthetic data, stopped mid-epoch."""

import json
import shutil
from pathlib import Path

import ase.io
import pytest

import hvdtrain
from hvdtrain import InputError, tensor_files
from tests import harness


@pytest.fixture(params=sorted((Path(__file__).parent / "formats").iterdir()), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_the_model_predicts_what_it_did(expected):
    atoms = ase.io.read("frames.xyz", 0)
    atoms.calc = hvdtrain.Calculator("run/model.safetensors", "cpu", "torch")
    harness.assert_close([atoms.get_potential_energy(), atoms.get_forces()], [expected["energy"], expected["forces"]])


def test_the_run_resumes_to_the_result_that_it_would_have_had(expected, caplog):
    assert hvdtrain.train("run/config.yaml").state == "finished" and "Resuming after step" in caplog.text
    harness.assert_close([record["loss"] for record in harness.records(Path("run"))], expected["losses"])


def test_files_of_a_later_release_or_with_a_flipped_bit_are_refused(expected):
    model = Path("run/model.safetensors")
    model.write_bytes(model.read_bytes()[:-1] + bytes([model.read_bytes()[-1] ^ 1]))
    with pytest.raises(InputError, match="checksum"):
        hvdtrain.Calculator(model)
    model.write_bytes(tensor_files.encode({}, "hvdtrain-model", 99))
    with pytest.raises(InputError, match=r"version 99 .* Upgrade"):
        hvdtrain.Calculator(model)
    Path("run/checkpoints/step-999.safetensors").write_bytes(tensor_files.encode({}, "hvdtrain-checkpoint", 99))
    with pytest.raises(InputError, match=r"version 99 .* Upgrade"):
        hvdtrain.train("run/config.yaml")
