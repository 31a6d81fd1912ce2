"""Other packages' models against those packages' own float64 predictions."""

import hashlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.models.saving import SavedModel
from hvdtrain.testing import ArchitectureTests
from tests import harness, samples
from tests.conftest import ROOT
from tests.programs.peer_files import SYMBOLS, crystal

MADE = {
    "sevennet": ["parity.pth", "modal.pth", "22May2024.pth"],
    "nequip": ["oam.ckpt", "oam.nequip.zip", "parity.ckpt"],
    "mace": ["off.model", "mp-0.model", "mp-0b.model", "mpa-0.model", "unscaled.model"],
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder in which a package has saved its tiny models."""
    folders = {}

    def folder_of(package):
        if package == "mace" and not (ROOT / ".venv-mace/ready").exists():
            pytest.skip("needs mace-torch: run `make peers`")
        harness.require(*{"sevennet": ["sevenn"], "nequip": ["nequip"]}.get(package, []))
        if package not in folders:
            python = ROOT / ".venv-mace/bin/python" if package == "mace" else sys.executable
            folder = tmp_path_factory.mktemp(package)
            harness.Job(None, python, "-m", f"tests.programs.{package}_files", folder, cwd=folder).finish()
            folders[package] = folder
        return folders[package]

    return folder_of


def published(real_data, name):
    """A foundation model's file, and its makers' predictions."""
    path = real_data.parent / "models/reference.json"
    if not path.exists():
        pytest.skip(f"needs the published models' reference values in {path}")
    entry = json.loads(path.read_text())["models"][name]
    if name.startswith("nequix"):
        return path.with_name(entry["file"]), entry
    harness.require("sevenn")
    return Path(importlib.util.find_spec("sevenn").origin).parent / "pretrained_potentials" / entry["file"], entry


def assert_predicts(calculator, atoms, expected):
    atoms.calc = calculator
    assert atoms.get_potential_energy() / len(atoms) == pytest.approx(expected["energy"] / len(atoms), rel=0, abs=1e-6)
    np.testing.assert_allclose(atoms.get_forces(), expected["forces"], rtol=0, atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), expected["stress"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["7net-0", "7net-l3i5", "7net-mf-0:PBE", "7net-mf-0:R2SCAN", "nequix-mp-1"])
def test_published_models_give_their_makers_numbers(real_data, tmp_path, name):
    file, entry = published(real_data, name)
    output = tmp_path / "model.safetensors"
    assert main(["import", str(file), str(output)]) == 0
    assert SavedModel.read(output).origin["sha256"] == entry["sha256"]
    # The kernels of degree 3 take a minute to compile, so only one such model runs on them here.
    kernels = "torch" if name == "7net-l3i5" else "fused"
    calculator = hvdtrain.Calculator(output, "cpu", kernels, dtype="float64", head=name.partition(":")[2] or None)
    for frame, expected in entry["frames"].items():
        path, index = frame.split("@")
        assert_predicts(calculator, ase.io.read(real_data / "materials" / path, int(index)), expected)


@pytest.mark.parametrize(("package", "file"), [(package, file) for package in MADE for file in MADE[package]])
def test_files_that_the_packages_save_give_their_numbers(made, tmp_path, package, file):
    source, output = made(package) / file, tmp_path / "model.safetensors"
    assert main(["import", str(source), str(output)]) == 0
    assert SavedModel.read(output).origin["sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    for head, expected in json.loads((made(package) / "expected.json").read_text())[file].items():
        assert_predicts(hvdtrain.Calculator(output, "cpu", "torch", dtype="float64", head=head), crystal(), expected)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("gaussian", "no exact equivalent of the block GaussianBasis"),
        ("late-cutoff", "apply_cutoff = False"),
        ("tanh", "the activation tanh in place of silu"),
        ("extra", "products.1.bias"),
        ("other-basis", "its basis"),
        ("weights-only", "holds no whole model"),
    ],
)
def test_a_model_that_we_cannot_represent_is_refused_by_name(made, tmp_path, capsys, file, message):
    assert main(["import", str(made("mace") / f"{file}.model"), str(tmp_path / "model.safetensors")]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_importing_needs_no_peer_package(made, tmp_path):
    files = [made("mace") / "mp-0.model", made("nequip") / "oam.nequip.zip", made("sevennet") / "modal.pth"]
    program = (
        "import sys; from hvdtrain.cli import main; "
        "sys.modules.update(dict.fromkeys(['mace', 'nequip', 'sevenn', 'lightning'])); "
        "sys.exit(sum(main(['import', file, 'model.safetensors']) for file in sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", program, *files], cwd=tmp_path, check=True)


def test_init_from_takes_a_packages_file_and_the_model_remembers_it(made, sample_data, tmp_path):
    config = samples.config(sample_data, tmp_path / "run", training={"epochs": 2})
    config["model"] = {"init_from": made("mace") / "mpa-0.model", "kernels": "torch"}
    model = SavedModel.read(hvdtrain.train(config).model)
    assert model.recipe.elements == ["H", "Li", "O", "Cu", "Au"]
    assert model.origin["started_from"]["origin"]["source"] == "MACE"


class Made(ArchitectureTests):
    elements = SYMBOLS

    @pytest.fixture(autouse=True)
    def _file(self, made):
        type(self).model = {"init_from": str(made(self.package) / self.file), "kernels": "fused"}


class TestImportedNequip(Made):
    package, file = "nequip", "oam.nequip.zip"


class TestImportedMace(Made):
    package, file = "mace", "mpa-0.model"


class Published(ArchitectureTests):
    @pytest.fixture(autouse=True)
    def _file(self, real_data):
        type(self).model = {"init_from": str(published(real_data, self.name)[0]), "kernels": "fused"}


class TestSevenNet0(Published):
    name, mirror_symmetric = "7net-0", False


class TestNequix(Published):
    name = "nequix-mp-1"
