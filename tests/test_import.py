"""Other packages' models against those packages' own float64 predictions."""

import hashlib
import importlib.util
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ase.data
import ase.io
import numpy as np
import pytest
import torch

import hvdtrain
from hvdtrain.cli import main
from hvdtrain.models.extending import extended
from hvdtrain.models.importers import import_model
from hvdtrain.models.saving import SavedModel
from hvdtrain.testing import ArchitectureTests
from tests import harness, samples
from tests.conftest import ROOT
from tests.programs.peer_files import SYMBOLS, crystal

pytestmark = pytest.mark.full

MADE = {
    "sevennet": ["default.pth", "base.pth", "mixed.pth", "flash.pth", "parity.pth", "modal.pth", "22May2024.pth"],
    "sevenn-0.11": ["mf-ompa.pth"],
    "sevenn-0.12": ["omni.pth"],
    "nequip": ["oam.ckpt", "oam.nequip.zip", "parity.ckpt"],
    "nequip-0.14": ["oam.ckpt", "oam.nequip.zip", "parity.ckpt", "no-parity.ckpt", "no-parity.nequip.zip"],
    "mace": ["off.model", "mp-0.model", "mp-0b.model", "mpa-0.model", "unscaled.model"],
}
PROGRAMS = {"sevenn-0.11": "sevennet", "sevenn-0.12": "sevennet", "nequip-0.14": "nequip"}


def python_with(package):
    """Today's SevenNet and nequip are in the tests' own environment, and each other package has one to itself."""
    if package in ("sevennet", "nequip"):
        harness.require("sevenn" if package == "sevennet" else package)
        return sys.executable
    if not (ROOT / f".venv-{package}/ready").exists():
        pytest.skip(f"needs the environment .venv-{package}: run `make peers`")
    return ROOT / f".venv-{package}/bin/python"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder in which a package has saved its tiny models."""
    folders = {}

    def folder_of(package):
        if package not in folders:
            python = python_with(package)
            folder = tmp_path_factory.mktemp(package)
            program = f"tests.programs.{PROGRAMS.get(package, package)}_files"
            harness.Job(None, python, "-m", program, folder, cwd=folder).finish()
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
        ("mh-1", "the block RealAgnosticResidualNonLinearInteractionBlock, which MACE-MH-1 has"),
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


@pytest.mark.parametrize("file", ["xl.ckpt", "xl.nequip.zip"])
def test_degree_4_is_refused_by_name(made, tmp_path, capsys, file):
    assert main(["import", str(made("nequip-0.14") / file), str(tmp_path / "model.safetensors")]) == 2
    assert "l_max = 4 (NequIP-OAM-XL has 4" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["model", "modifiers"], [{"modifier": "add_charges"}], "the modifier 'add_charges'"),
        (["model", "model", "long_range"], True, "the setting 'long_range'"),
        (["model", "model", "pair_potential", "per_atom_energy_field"], "other", "'per_atom_energy_field'"),
        (["model", "model", "pair_potential", "_target_"], "mine.ZBL", "the pair potential 'mine.ZBL'"),
        (["info_dict", "training_module", "_target_"], "mine.EMALightningModule", "the training module"),
        (["info_dict", "data", "_target_"], "nequip.data.datamodule.sGDML_CCSD_DataModule", "kcal/mol"),
    ],
)
def test_a_nequip_setting_that_could_change_the_results_is_refused(made, tmp_path, capsys, keys, value, message):
    checkpoint = torch.load(made("nequip-0.14") / "oam.ckpt", weights_only=False)
    section = checkpoint["hyper_parameters"]
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    torch.save(checkpoint, tmp_path / "changed.ckpt")
    assert main(["import", str(tmp_path / "changed.ckpt"), str(tmp_path / "model.safetensors")]) == 2
    assert message in capsys.readouterr().err


def test_a_model_of_all_elements_has_each_of_them_and_no_placeholder(made):
    assert import_model(made("sevenn-0.12") / "omni.pth").recipe.elements == ase.data.chemical_symbols[1:]


@pytest.mark.parametrize(
    ("package", "file", "head"),
    [("sevennet", "default.pth", None), ("sevenn-0.11", "mf-ompa.pth", "mpa"), ("nequip-0.14", "oam.nequip.zip", None)],
)
def test_fine_tuning_lowers_the_training_loss(made, sample_data, tmp_path, package, file, head):
    config = samples.config(sample_data, tmp_path / "run", training={"epochs": 3}, optimizer={"lr": 0.01})
    config["model"] = {"init_from": made(package) / file, "init_head": head, "kernels": "torch"}
    hvdtrain.train(config)
    first, *_, last = harness.records(tmp_path / "run", "train")
    assert last["loss"] < first["loss"]


def test_new_elements_leave_the_known_ones_their_own_self_connections(made, tmp_path):
    base = import_model(made("sevennet") / "default.pth")
    recipe = replace(base.recipe, elements=["H", "Li", "O", "Cu", "Au"], dtype="float64")
    weights = extended(base, recipe, [0], seed=0, name="the base").state_dict()
    output = tmp_path / "model.safetensors"
    SavedModel(recipe, weights, {}).write(output)
    expected = json.loads((made("sevennet") / "expected.json").read_text())["default.pth"]["default"]
    assert_predicts(hvdtrain.Calculator(output, "cpu", "fused", dtype="float64"), crystal(), expected)


def test_importing_needs_no_peer_package(made, tmp_path):
    files = [made("mace") / "mp-0.model", made("nequip") / "oam.nequip.zip", made("sevennet") / "modal.pth"]
    program = (
        "import sys; from hvdtrain.cli import main; "
        "sys.modules.update(dict.fromkeys(['mace', 'nequip', 'sevenn', 'lightning'])); "
        "sys.exit(sum(main(['import', file, f'{n}.safetensors']) for n, file in enumerate(sys.argv[1:])))"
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


class TestImportedSevenNet(Made):
    package, file = "sevennet", "default.pth"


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
