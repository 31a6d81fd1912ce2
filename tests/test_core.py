"""The repulsive core: it closes holes, leaves the training frames alone, and keeps forces the energy's derivatives."""

import json
from dataclasses import asdict, replace

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.data import chemical_symbols
from ase.neighborlist import neighbor_list

import hvdtrain
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.geometry.graph import Graph, Pairs
from hvdtrain.models.repulsive_core import RepulsiveCore
from hvdtrain.models.saving import MODEL, SavedModel
from hvdtrain.runtime import tensor_files
from hvdtrain.runtime.formats import Format
from tests import harness, samples
from tests.programs import own_models

MODELS = {
    "fused": {"kernels": "fused"},
    "torch with zbl": {"kernels": "torch", "zbl": True},
    "mace": {"name": "mace", "kernels": "torch", "options": {"max_ell": 1}},
}


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return samples.write(tmp_path_factory.mktemp("core") / "emt.xyz", copper_gold_frames(60, 0))


def train(frames, output, **model):
    sections = {
        "data": {"train": frames, "validation": 0, "test": []},
        "model": samples.TINY_MODEL | model,
        "training": {"epochs": 2},
    }
    return hvdtrain.train(samples.config("", output, **sections)).model


def scaled(atoms, factor):
    return Atoms(atoms.numbers, atoms.positions * factor, cell=atoms.cell * factor, pbc=atoms.pbc)


def energies_per_atom(model, structures):
    calculator = hvdtrain.Calculator(model, "cpu")
    return np.array([calculator.get_potential_energy(atoms) / len(atoms) for atoms in structures])


def with_readout_times(factor, source, target):
    model = SavedModel.read(source)
    replace(model, weights=model.weights | {"network.readout": factor * model.weights["network.readout"]}).write(target)
    return target


def test_it_closes_holes_that_zbl_alone_leaves_open_and_changes_no_training(frames, tmp_path):
    runs = [train(frames, tmp_path / str(core), zbl=True, repulsive_core=core) for core in (False, True)]
    harness.assert_close(*(harness.records(run.parent) for run in runs), 0)
    harness.assert_close(*(energies_per_atom(run, ase.io.read(frames, ":")) for run in runs), 1e-13)

    crystals = [scaled(bulk("Cu", a=3.6), factor) for factor in np.linspace(0.7, 0.3, 30)]
    dimers = [samples.dimer(distance) for distance in np.linspace(1.2, 0.1, 30)]
    rises = {run: [] for run in runs}
    for run in runs:
        for factor in (-1000, 1000):  # one of the two has a deep hole
            model = with_readout_times(factor, run, tmp_path / "spoilt.safetensors")
            for series in (crystals, dimers):
                rises[run].append((np.diff(energies_per_atom(model, series)) > 0).all())
    assert [all(series) for series in rises.values()] == [False, True]


def test_deep_inside_it_the_energy_is_zbls(frames, tmp_path):
    model, distance = train(frames, tmp_path / "run"), 0.2
    reduced = distance * (29**0.23 + 79**0.23) / 0.4685
    terms = [(0.18175, 3.1998), (0.50986, 0.94229), (0.28022, 0.4029), (0.02817, 0.20162)]
    expected = 14.399645 * 29 * 79 / distance * sum(share * np.exp(-rate * reduced) for share, rate in terms)
    close, apart = 2 * energies_per_atom(model, [samples.dimer(distance), samples.dimer(9)])
    assert close - apart == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [*MODELS, "factory"])
def test_forces_and_stress_match_finite_differences_where_it_takes_over(frames, tmp_path, kind):
    if kind == "factory":
        overrides = ["model.zbl=true", f"data.train={frames}", "data.validation=0", "data.test=[]", "training.epochs=1"]
        model = hvdtrain.train(own_models.config("", tmp_path / "run"), overrides).model
    else:
        model = train(frames, tmp_path / "run", **MODELS[kind])
    atoms = scaled(bulk("Cu", a=3.6, cubic=True), 0.88).repeat((2, 1, 1))
    atoms.rattle(0.05, seed=0)
    atoms.positions[0] += [0.3, 0.3, 0]  # below the shortest training distance
    saved = SavedModel.read(model, trust_code=True)
    replace(saved, weights=saved.weights | {"core.limits": 0 * saved.weights["core.limits"]}).write(tmp_path / "open")
    without = hvdtrain.Calculator(tmp_path / "open", "cpu", trust_code=True).get_potential_energy(atoms)
    atoms.calc = hvdtrain.Calculator(model, "cpu", MODELS.get(kind, {}).get("kernels", "auto"), trust_code=True)
    assert atoms.get_potential_energy() > without + 1
    harness.assert_close(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), 1e-5)
    harness.assert_close(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), 1e-6)


def test_the_recorded_distances_are_ases(frames, tmp_path):
    expected = {}
    for atoms in ase.io.iread(frames):
        for i, j, distance in zip(*neighbor_list("ijd", atoms, 3.5), strict=True):
            pair = frozenset(atoms.symbols[[i, j]])
            expected[pair] = min(distance, expected.get(pair, np.inf))
    pairs = json.loads((train(frames, tmp_path / "run").parent / "coverage.json").read_text())["pairs"]
    assert {frozenset(pair): shortest for *pair, shortest in pairs} == pytest.approx(expected)


def test_training_on_moves_it_out_of_the_way_of_new_frames_and_can_add_it(frames, tmp_path):
    random = np.random.RandomState(0)
    dense = [samples.labelled(scaled(atoms, 0.75), random) for atoms in copper_gold_frames(4, 1)]
    dense[0].symbols[0] = "Ag"
    new = samples.write(tmp_path / "dense.xyz", dense)
    results = {}
    for before, after in ((True, None), (True, False), (False, None), (False, True)):
        first = train(frames, tmp_path / f"first-{before}", repulsive_core=before)
        config = {"output": tmp_path / f"{before}-{after}", "dtype": "float64", "data": {"train": new, "validation": 0}}
        overrides = [f"model.init_from={first}", "training.epochs=1", "model.kernels=torch"]
        if after is not None:
            overrides.append(f"model.repulsive_core={after}")
        model = hvdtrain.train(config, overrides).model
        assert SavedModel.read(model).recipe.core == (before if after is None else after)
        results[before, after] = energies_per_atom(model, dense)
    harness.assert_close(list(results.values()), [results[False, None]] * 4, 1e-9)


def water_frames(count, stretch=1.0):
    random, frames = np.random.RandomState(0), []
    for _ in range(count):
        atoms = scaled(molecule("H2O"), stretch)
        atoms.rattle(0.03, rng=random)
        frames.append(samples.labelled(atoms, random))
    return frames


def tuned_unchanged(base, frames, output, *overrides):
    """Fine-tuned at a rate of zero, so that only the core can change a force."""
    config = {"output": output, "dtype": "float64", "data": {"train": frames, "validation": 0}}
    settings = [f"model.init_from={base}", "training.epochs=1", "model.kernels=torch", "model.repulsive_core=true"]
    return hvdtrain.train(config | {"optimizer": {"name": "adam", "lr": 1e-300}}, [*settings, *overrides]).model


def forces_of(model, structures, head=None):
    calculator = hvdtrain.Calculator(model, "cpu", "torch", head=head)
    return np.vstack([calculator.get_forces(atoms) for atoms in structures])


def without_core(model, target):
    saved = SavedModel.read(model)
    weights = {name: tensor for name, tensor in saved.weights.items() if not name.startswith("core.")}
    replace(saved, recipe=replace(saved.recipe, core=False), weights=weights).write(target)
    return target


def as_version_3(model, target, shortest, **origin):
    saved = SavedModel.read(model)
    recipe = {key: value for key, value in asdict(saved.recipe).items() if key not in ("caveats", "core_may_be_narrow")}
    weights = {name: tensor for name, tensor in saved.weights.items() if name != "core.floors"}
    weights["core.shortest"] = torch.tensor(shortest, dtype=torch.float64)
    state = {"recipe": recipe, "weights": weights, "reading": saved.reading, "origin": saved.origin | origin}
    target.write_bytes(tensor_files.encode(state, Format(MODEL.name, MODEL.migrations[:2])))
    return target


@pytest.fixture(scope="module")
def water_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("water")
    data = {"train": samples.write(folder / "water.xyz", water_frames(8)), "validation": 0, "test": []}
    config = samples.config("", folder / "run", data=data, loss={"stress": 0}, model={"kernels": "torch"})
    return hvdtrain.train(config, ["model.preset=null"]).model  # the form that version 3 had


@pytest.mark.parametrize("first", ["with a core", "without", "version 3", "version 3 with a core for copper"])
def test_a_model_that_knows_water_keeps_its_forces_through_fine_tuning_on_copper(water_model, frames, tmp_path, first):
    water, base = water_frames(8), water_model
    expected = forces_of(without_core(water_model, tmp_path / "bare"), water)
    if first == "without":
        base = tmp_path / "bare"
    elif first == "version 3":
        base = as_version_3(water_model, tmp_path / "old", 0.85)
    elif first != "with a core":
        base = as_version_3(water_model, tmp_path / "old", 2.2, started_from={"file": "a", "origin": {}})
        assert np.abs(forces_of(base, water) - expected).max() > 0.5 * np.abs(expected).max()  # as it always was
    for generation in ("second", "third"):
        base = tuned_unchanged(base, frames, tmp_path / generation)
        harness.assert_close(forces_of(base, water), expected, 1e-10)
    walls = energies_per_atom(base, [samples.dimer(0.9, "Cu2"), samples.dimer(0.1, "O2")])
    assert (walls - energies_per_atom(base, [samples.dimer(9, "Cu2"), samples.dimer(9, "O2")]) > 50).all()


def test_replayed_frames_are_labelled_without_the_core_and_stay_outside_it(water_model, frames, tmp_path):
    pool = samples.write(tmp_path / "pool.xyz", water_frames(3, stretch=0.6))
    squeezed = ase.io.read(pool, ":")
    expected = forces_of(without_core(water_model, tmp_path / "bare"), squeezed)
    assert np.abs(forces_of(water_model, squeezed) - expected).max() > 1
    model = tuned_unchanged(water_model, frames, tmp_path / "run", f"replay.files={pool}")
    harness.assert_close(harness.last_checkpoint(model.parent)["replay"]["labels"]["forces"], expected, 1e-10)
    harness.assert_close(forces_of(model, squeezed, "replay"), expected, 1e-10)


def test_each_pair_has_its_own_floor_and_none_flattens_a_bond_that_training_lacked():
    elements = ["H", "C", "O", "Ti", "Cu"]
    core = RepulsiveCore(elements, 5.0)
    core.fit({}, {("H", "O"): 0.7, ("H", "H"): 1.5, ("C", "C"): 1.5, ("O", "Ti"): 4.0, ("Cu", "Cu"): 2.0})

    def seen(first, second, distance):
        pairs = Pairs(np.array([[0, 1]]), np.array([[distance, 0.0, 0.0]]))
        graph = Graph.join([np.array([elements.index(first), elements.index(second)])], [pairs], torch.float64)
        return core(graph).vectors.norm().item()

    for bond in [("H", "H", 0.74), ("C", "C", 1.2), ("C", "O", 1.13), ("Ti", "O", 1.62), ("O", "H", 0.7)]:
        assert seen(*bond) == bond[2]
    assert [seen("Cu", "Cu", 0.3), seen("O", "H", 0.1)] == pytest.approx([1.6, 0.56], abs=1e-3)


def test_the_calculator_says_once_that_it_acted(frames, tmp_path, caplog):
    calculator = hvdtrain.Calculator(train(frames, tmp_path / "run"), "cpu")
    counts = []
    for factor in (1, 0.7, 0.6):
        calculator.get_forces(scaled(bulk("Cu", a=3.6), factor))
        counts.append(caplog.text.count("The repulsive core has acted"))
    assert counts == [0, 1, 1]


@pytest.mark.parametrize("elements", [["Cu", "Au", "H"], ["Cu", "Au", "H", *chemical_symbols[2:20]]], ids=len)
def test_the_quick_check_calls_the_core_idle_exactly_where_it_changes_nothing(elements):
    """With few elements, a table bounds the crowding first. The limits are such that about half of the cases act."""
    core = RepulsiveCore(elements, 4.0)
    core.fit({"Cu": 3.0, "Au": 6.0, "H": 0.4}, {("Cu", "Cu"): 2.0, ("Cu", "Au"): 2.0})
    random = np.random.RandomState(0)
    answers = []
    for _ in range(200):
        vectors = random.normal(size=(3, 3))
        vectors *= random.uniform(1.2, 4.2, (3, 1)) / np.linalg.norm(vectors, axis=1, keepdims=True)
        graph = Graph.join(
            [random.randint(3, size=3)], [Pairs(np.array([[0, 1], [0, 2], [1, 2]]), vectors)], torch.float64
        )
        answers.append(core.is_idle(graph))
        assert answers[-1] == (not core(graph).depths.any())
    assert 20 < sum(answers) < 180
