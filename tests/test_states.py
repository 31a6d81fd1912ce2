"""Total charge and spin as inputs. The labels are synthetic: a harmonic bond of its own for each state, or GFN2-xTB."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atoms

import hvdtrain
from benchmarks.accuracy.states import SPINS, xtb_frames
from hvdtrain import InputError, cli
from hvdtrain.models.saving import SavedModel
from tests import harness, samples
from tests.programs import own_models

# By charge and spin: the energy at rest, and the length of the bond there.
BONDS = {(0, 2): (-10.0, 0.97), (-1, 1): (-12.0, 1.05), (1, 3): (3.0, 0.90)}
MODEL = samples.TINY_MODEL | {"features": 8, "repulsive_core": False}


def hydroxyl(length, charge, spin, keys=("charge", "spin")):
    rest_energy, rest_length = BONDS[charge, spin]
    atoms = Atoms("OH", [[0, 0, 0], [0, 0, length]], info=dict(zip(keys, (charge, spin), strict=False)))
    atoms.info["REF_energy"] = rest_energy + 10 * (length - rest_length) ** 2
    atoms.arrays["REF_forces"] = 20 * (length - rest_length) * np.array([[0, 0, 1.0], [0, 0, -1]])
    return atoms


def frames(states=BONDS, count=12, **options):
    return [hydroxyl(length, *state, **options) for state in states for length in np.linspace(0.85, 1.15, count)]


def train(folder, training_frames, *overrides, name="run", epochs=1):
    data = {"train": samples.write(folder / f"{name}.xyz", training_frames), "validation": 0}
    config = {"output": folder / name, "dtype": "float64", "device": "cpu", "data": data, "model": MODEL}
    return hvdtrain.train(config | {"training": {"epochs": epochs}}, overrides).model


def energy(model, **info):
    return hvdtrain.Calculator(model, "cpu").get_potential_energy(Atoms("OH", [[0, 0, 0], [0, 0, 1]], info=info))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(tmp_path_factory.mktemp("states"), frames(), epochs=120)


@pytest.mark.parametrize("kernels", ["fused", "torch"])
def test_one_structure_has_the_energy_and_forces_of_each_state_and_the_cache_notices(model, kernels):
    atoms = hydroxyl(1.0, 0, 2)
    atoms.calc = hvdtrain.Calculator(model, "cpu", kernels)
    for charge, spin in [*BONDS, (0, 2)]:
        atoms.info.update(charge=charge, spin=spin)
        label = hydroxyl(1.0, charge, spin)
        assert atoms.get_potential_energy() == pytest.approx(label.info["REF_energy"], abs=0.03)
        harness.assert_close(atoms.get_forces(), label.arrays["REF_forces"], 0.2)


def test_what_atoms_leave_out_is_neutral_or_the_only_choice_and_other_usual_keys_count(model):
    assert energy(model) == energy(model, charge=0, spin=2)
    anion = energy(model, charge=-1, spin=1)
    assert anion == energy(model, charge=-1) == energy(model, total_charge="-1.0", multiplicity="singlet")
    with pytest.raises(InputError, match="both charge = -1 and total_charge = 1"):
        energy(model, charge=-1, total_charge=1)


@pytest.mark.parametrize("info", [{"charge": 2}, {"charge": 0.5}, {"charge": -1, "spin": 3}, {"spin": 1}])
def test_a_state_that_was_never_seen_is_refused(model, tmp_path, capsys, info):
    with pytest.raises(InputError, match=r"is not in the training data, which has charge -1 with spin 1, charge 0"):
        energy(model, **info)
    atoms = hydroxyl(1.0, 0, 2, keys=())
    atoms.info.update(info)
    file = str(samples.write(tmp_path / "a.xyz", [hydroxyl(1.0, 0, 2), atoms]))
    assert cli.main(["evaluate", str(model), file]) == 2
    assert cli.main(["select", str(model), f"--from={file}", "--count=1", f"--output={tmp_path}/picks.xyz"]) == 2
    assert capsys.readouterr().err.count("a.xyz, frame 1: charge") == 2


def test_a_model_of_one_state_takes_no_input_but_knows_its_state(tmp_path):
    anion = train(tmp_path, frames([(-1, 1)]))
    assert not SavedModel.read(anion).recipe.takes_states
    assert energy(anion) == energy(anion, charge=-1, spin=1)
    with pytest.raises(InputError, match="charge 0 is not in the training data"):
        energy(anion, charge=0)
    unstated = train(tmp_path, frames([(0, 2)], keys=()), name="unstated")
    assert energy(unstated) == energy(unstated, charge=0, spin=2)
    for info in ({"charge": -1}, {"spin": 4}):
        with pytest.raises(InputError, match="not in the training data, which has charge 0"):
            energy(unstated, **info)


def test_keys_of_other_names_are_read_and_remembered(tmp_path):
    named = train(tmp_path, frames(keys=("q", "mult")), "data.keys={charge: q, spin: mult}")
    usual = train(tmp_path, frames(), name="usual")
    assert energy(named, q=1) == energy(named, charge=1) == energy(usual, charge=1) != energy(usual)
    with pytest.raises(InputError, match=r"data\.keys\.charge is Q2, but no frame"):
        train(tmp_path, frames(), "data.keys.charge=Q2", name="misspelt")


@pytest.mark.parametrize(("key", "value", "rule"), [("spin", 0, "multiplicity 2S"), ("charge", 0.5, "whole charges")])
def test_states_of_another_convention_are_refused_unless_they_are_ignored(tmp_path, caplog, key, value, rule):
    training_frames = frames()
    training_frames[3].info[key] = value
    with pytest.raises(InputError, match=rf"frame 3 has .*{rule}.*data\.use_charge_and_spin: false"):
        train(tmp_path, training_frames)
    blind = train(tmp_path, training_frames, "data.use_charge_and_spin=false")
    assert energy(blind, charge=1) == energy(blind, charge=7)
    assert "differ in charge, which this run ignores" in caplog.text
    assert {"mixed_charge", "mixed_spin"} <= {caveat["kind"] for caveat in SavedModel.read(blind).recipe.caveats}


def test_a_frame_in_another_state_is_another_frame(model, tmp_path):
    pool = samples.write(tmp_path / "pool.xyz", [hydroxyl(1.0, *state) for state in [*BONDS, (1, 3)]])
    labelled = samples.write(tmp_path / "labelled.xyz", [hydroxyl(1.0, 0, 2, keys=())])
    options = [f"--from={pool}", f"--labelled={labelled}", "--count=9", f"--output={tmp_path}/picks.xyz"]
    assert cli.main(["select", str(model), *options]) == 0
    picks = ase.io.read(tmp_path / "picks.xyz", ":")
    assert sorted((atoms.info["charge"], atoms.info["spin"]) for atoms in picks) == [(-1, 1), (1, 3)]


def test_validation_keeps_a_geometry_on_one_side_and_a_rare_state_in_training(tmp_path):
    train(tmp_path, [*frames([(0, 2), (-1, 1)], count=20), hydroxyl(1.3, 1, 3)], "data.validation=0.5")
    training, validation = harness.records(tmp_path / "run")
    assert training["frames"] % 2 == 1 and validation["frames"] % 2 == 0


def test_predictions_keep_the_state_and_equal_the_calculators(model, tmp_path):
    file = samples.write(tmp_path / "a.xyz", [hydroxyl(1.0, *state) for state in BONDS])
    assert cli.main(["evaluate", str(model), str(file), f"--predictions={tmp_path}/out.xyz"]) == 0
    for atoms, (charge, spin) in zip(ase.io.read(tmp_path / "out.xyz", ":"), BONDS, strict=True):
        assert (atoms.info["charge"], atoms.info["spin"]) == (charge, spin)
        assert atoms.get_potential_energy() == pytest.approx(energy(model, charge=charge), abs=1e-9)


def test_an_ion_is_no_reference_beside_its_atom(tmp_path):
    def lone(symbol, total, charge):
        return Atoms(symbol, info={"REF_energy": total, "charge": charge, "config_type": "IsolatedAtom"})

    model = train(tmp_path, [lone("O", -7.0, -1), lone("O", -5.0, 0), lone("H", -1.0, 0), *frames()])
    assert SavedModel.read(model).weights["reference_energies"].tolist() == [[-1.0, -5.0]]


def test_fine_tuning_gives_a_neutral_model_states_and_fits_their_energies(tmp_path):
    first = train(tmp_path, frames([(0, 2)], keys=()), name="first", epochs=30)
    second = train(tmp_path, frames(), f"model.init_from={first}", "optimizer.lr=1e-12")
    for charge, spin in BONDS:
        assert energy(second, charge=charge) == pytest.approx(BONDS[charge, spin][0], abs=0.3)


def test_replay_keeps_the_states_of_the_first_model(model, tmp_path):
    unknown = Atoms("OH", [[0, 0, 0], [0, 0, 1.2]], info={"charge": 5})
    pool = samples.write(tmp_path / "pool.xyz", [*frames(count=3), unknown])
    overrides = [f"model.init_from={model}", f"replay.files={pool}", "optimizer.lr=1e-12"]
    tuned = train(tmp_path, frames([(1, 3)]), *overrides)
    assert len(harness.last_checkpoint(tuned.parent)["replay"]["atoms"]) == 9
    replayed = hvdtrain.Calculator(tuned, "cpu", head="replay")
    for state in BONDS:
        atoms = hydroxyl(1.0, *state)
        assert replayed.get_potential_energy(atoms) == pytest.approx(energy(model, charge=state[0]), abs=1e-6)
    with pytest.raises(InputError, match="which has charge 1 with spin 3"):
        energy(tuned, charge=-1)


def test_info_and_the_report_know_the_states(model, capsys):
    assert cli.main(["info", str(model), "--json"]) == 0
    assert sorted(json.loads(capsys.readouterr().out)["states"]["default"]) == sorted(map(list, BONDS))
    assert cli.main(["report", str(model.parent), "--md-steps=2"]) == 0


def test_a_factorys_model_is_told_the_state(tmp_path, caplog):
    model = {"name": "tests.test_states:ReadsTheState", "cutoff": 3.5}
    data = {"train": samples.write(tmp_path / "a.xyz", frames()), "validation": 0}
    path = hvdtrain.train({"output": tmp_path / "run", "data": data, "model": model}, ["training.epochs=1"]).model
    hvdtrain.Calculator(path, "cpu", trust_code=True).get_potential_energy(hydroxyl(1.0, 1, 3))
    assert ReadsTheState.last == ([1, 1], [3, 3]) and "must read graph.charge and graph.spin" in caplog.text


class ReadsTheState(own_models.PairNetwork):
    def forward(self, graph):
        ReadsTheState.last = graph.charge.tolist(), graph.spin.tolist()
        return super().forward(graph)


@pytest.mark.full
def test_three_charge_states_of_xtbs_water_are_learnt_only_with_the_inputs(tmp_path):
    harness.require("tblite")
    training, test = ([a for q in SPINS for a in xtb_frames(["H2O"], q, 20, seed + q)] for seed in (1, 11))
    errors = []
    for uses in ("true", "false"):
        model = train(tmp_path, training, f"data.use_charge_and_spin={uses}", name=uses, epochs=60)
        calculator = hvdtrain.Calculator(model, "cpu")
        errors.append(np.mean([np.abs(calculator.get_forces(a) - a.arrays["REF_forces"]) for a in test]))
    assert errors[0] < errors[1] / 4
