"""Labels, geometry, reference energies and splits, and what `hvdtrain check` says of them."""

import itertools
import json
import re

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule
from ase.constraints import FixAtoms
from ase.stress import voigt_6_to_full_3x3_stress

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.geometry.neighbours import find_pairs
from tests import harness, samples
from tests.data_tools import expected, load, stored
from tests.harness import assert_close


@pytest.fixture
def random():
    return np.random.RandomState(0)


@pytest.fixture
def frames(random):
    return [samples.labelled(samples.crystal(random), random, stress=True) for _ in range(6)]


@pytest.fixture
def write(tmp_path):
    return lambda frames, name="a.xyz": samples.write(tmp_path / name, frames)


@pytest.fixture
def check(tmp_path, capsys):
    def check(train, *arguments):
        config = {"output": str(tmp_path / "run"), "data": {"train": str(train), "validation": 0}}
        (tmp_path / "c.yaml").write_text(json.dumps(config))
        assert main(["check", str(tmp_path / "c.yaml"), "--json", *arguments]) == 0
        assert not (tmp_path / "run").exists()
        return json.loads(capsys.readouterr().out)

    return check


def test_check_equals_numpy_and_counts_missing_labels(check, sample_data):
    report = check(sample_data / "train.xyz", f"data.test={sample_data}/seven.xyz", "--ranks", "1", "--ranks", "64")
    frames = ase.io.read(sample_data / "train.xyz", ":")
    labels = {
        name: [(a, a.calc.results[name]) for a in frames if name in a.calc.results]
        for name in ("energy", "forces", "stress")
    }
    wanted = {
        "frames": 23,
        "atoms": sum(map(len, frames)),
        "edges": sum(len(brute_force_distances(atoms, 5.0, reach=2)) for atoms in frames),
        "elements": ["Li", "Cu", "Au"],
        "labelled": {"energy": 22, "forces": 22, "stress": 1},
        "energy_per_atom_mean": np.mean([energy / len(atoms) for atoms, energy in labels["energy"]]),
        "forces_rms": np.sqrt(np.square(np.concatenate([forces for _, forces in labels["forces"]])).mean()),
        "stress_mean": labels["stress"][0][1],
    }
    assert_close({key: report["train"][key] for key in wanted}, wanted)
    assert [report[split]["frames"] for split in report] == [23, 0, 7]
    assert report["train"]["balance"]["1"] == 1 > 10 / 64 >= report["train"]["balance"]["64"]


def test_the_log_says_which_keys_were_taken(check, write, frames, caplog):
    frames[0].info["REF_energy"] = frames[0].info.pop("energy")
    frames[1].info["corrected_energy"] = 5.0
    assert check(write(frames))["train"]["keys"]["energy"] == {"REF_energy": 1, "energy": 5}
    assert "energy from REF_energy and energy, forces from forces" in caplog.text
    assert "not used: corrected_energy" in caplog.text


def test_two_conventional_keys_must_agree_or_be_settled(write, frames):
    for atoms in frames:
        atoms.info["dft_energy"] = atoms.info["energy"]
    assert len(load(write(frames)).train) == 6
    frames[4].info["dft_energy"] += 1e-3
    with pytest.raises(InputError, match=r"frame 4: both energy .* dft_energy .*data.keys: \{energy: dft_energy\}"):
        load(write(frames))
    train = load(write(frames), keys={"energy": "dft_energy"}).train
    assert train.column("energy")[4] == frames[4].info["dft_energy"]


@pytest.mark.parametrize(
    "settings", [{"keys": {"energy": "enrgy"}}, {"keys": {"weight": "w"}}, {"loss": {"stress": 1}}]
)
def test_a_label_that_no_frame_has_lists_the_keys_present(sample_data, settings):
    with pytest.raises(InputError, match=r"one.xyz.*keys present are: energy, forces"):
        load(sample_data / "one.xyz", **settings)


def test_a_named_key_does_not_silently_hide_another_files_labels(write, frames):
    frames[0].info["e"] = frames[0].info.pop("energy")
    with pytest.raises(InputError, match=r"no frame of .*b.xyz.*data.per_file"):
        load([write(frames[:1]), write(frames[1:], "b.xyz")], keys={"energy": "e"})


def test_fixed_atoms_keep_their_computed_force(write, frames):
    frames[0].set_constraint(FixAtoms([0, 2]))
    assert "move_mask" in write(frames).read_text()
    assert_close(stored(load(write(frames)).train)[0], expected(frames[0]))


def test_every_form_of_stress_gives_one_tensor(write, frames):
    atoms = frames[0]
    six = atoms.info.pop("stress")
    full, volume = voigt_6_to_full_3x3_stress(six), atoms.get_volume()

    def read(entries, **settings):
        path = write([atoms])
        path.write_text(path.read_text().replace(" pbc=", f" {entries} pbc="))
        return stored(load(path, **settings).train)[0].get("stress")

    def flat(values):
        return '"' + " ".join(map(str, np.ravel(values))) + '"'

    virial = f"Virial={flat(-volume * full)}"
    for entries in (f"stress={flat(six)}", f"stress={flat(full)}", f"stress={full.tolist()}", virial):
        assert_close(read(entries), six)
    assert_close(read(f"virial={flat(-volume * six)} stress={flat(full)}"), six)
    assert_close(read(f"stress={flat(-10 * six / units.GPa)}", units={"stress": "-kbar"}), six)
    assert read(f"virial={flat([-1e6] * 9)}") is None
    with pytest.raises(InputError, match=r"frame 0: stress and Virial disagree.*data.keys"):
        read(f"{virial} stress={flat(-six)}")
    assert_close(read(f"{virial} stress={flat(-six)}", keys={"virial": "Virial"}), six)


def test_atomic_units(write, frames):
    atoms = frames[0].copy()
    atoms.set_cell(atoms.cell / units.Bohr, scale_atoms=True)
    atoms.info = {"energy": atoms.info["energy"] / units.Ha, "stress": atoms.info["stress"] / units.Ha * units.Bohr**3}
    atoms.arrays["forces"] *= units.Bohr / units.Ha
    train = load(write([atoms]), units={"energy": "Hartree", "length": "Bohr"}).train
    assert_close(stored(train), [expected(frames[0])], 1e-6)


def test_suspicious_and_shared_frames_are_shown(check, write, frames, caplog):
    frames[1].positions[0] = frames[1].positions[1] + 0.2
    frames[2].arrays["forces"][0, 0] = 500
    frames[3].info["energy"] = 90.0
    report = check(write(frames), f"data.test={write(frames[4:], 'b.xyz')}", "data.reference_energies={Cu: -3, Au: -3}")
    assert [found["first"][0][-7:] for found in report["train"]["suspicious"].values()] == [f"frame {n}" for n in "123"]
    assert (report["train"]["frames"], report["train"]["taken_out"]) == (4, 2)
    assert report["test"]["shared_with"] == {"train": 0, "validation": 0}
    assert "Taken out of training, since data.test or data.validation has them too: 2 frames" in caplog.text


def brute_force_distances(atoms, cutoff, reach=9):
    atoms = atoms.copy()
    atoms.wrap()
    shifts = np.array(list(itertools.product(*(range(-reach, reach + 1) if on else [0] for on in atoms.pbc))))
    images = (atoms.positions + (shifts @ atoms.cell.array)[:, None]).reshape(-1, 3)
    distances = np.linalg.norm(images - atoms.positions[:, None], axis=2)
    return np.sort(distances[(distances > 1e-9) & (distances < cutoff)])


def awkward_geometries():
    slab = fcc111("Cu", (1, 2, 3), a=3.7)  # its third cell vector is zero
    slab.rotate(35, (1, 2, 0.5), rotate_cell=True)
    unwrapped = samples.crystal(np.random.RandomState(1))
    unwrapped.positions += np.array([[7, 0, -3], [0, 0, 0], [-40, 2, 9], [1, 1, 1]]) @ unwrapped.cell.array
    boxed = molecule("C6H6", cell=[1, 1, 1])
    boxed.symbols = "Cu6Au6"
    boxed.positions *= 2
    wire = Atoms("CuAu", [[0, 0, 0], [1, 2, 0.3]], cell=[[2.5, 0.4, 0], [0.1, 0, 0], [0, 0, 0]], pbc=[1, 0, 0])
    return {
        "one atom": bulk("Cu", a=3.7),
        "tilted slab": slab,
        "unwrapped": unwrapped,
        "dummy cell": boxed,
        "wire": wire,
    }


@pytest.fixture(scope="module")
def model(sample_data, tmp_path_factory):
    """Trained on batches in which molecules without a cell sit beside crystals."""
    return hvdtrain.train(samples.config(sample_data, tmp_path_factory.mktemp("model"), training={"epochs": 1})).model


@pytest.mark.parametrize("name", awkward_geometries())
def test_edges_equal_brute_force_and_energy_equals_the_supercells(model, name):
    atoms = awkward_geometries()[name]
    pairs = find_pairs(atoms.positions, atoms.cell.array, atoms.pbc, 5.0)
    assert_close(np.sort(np.linalg.norm(pairs.vectors, axis=1).repeat(2)), brute_force_distances(atoms, 5.0))
    larger = atoms.repeat(np.where(atoms.pbc, 3, 1))
    if not atoms.pbc.any():
        larger.cell = [50, 50, 50]
    calculator = hvdtrain.Calculator(model, device="cpu")
    assert_close(*(calculator.get_potential_energy(each) / len(each) for each in (atoms, larger)))


def test_a_heavily_sheared_cell_has_the_edges_of_its_lattice():
    atoms = bulk("Cu", a=3.7)
    sheared = np.array([[1, 0, 0], [900, 1, 0], [0, 700, 1]]) @ atoms.cell.array
    assert 2 * len(find_pairs(atoms.positions, sheared, atoms.pbc, 5.0).atoms) == len(brute_force_distances(atoms, 5.0))


def test_a_molecule_beside_a_crystal_has_no_stress_and_causes_no_nan(write, frames, random, tmp_path, caplog):
    molecules = [samples.labelled(samples.dimer(distance), random, stress=True) for distance in (2.4, 2.5)]
    data = {
        "train": write([frames[1], molecules[0]]),
        "validation": write([frames[0], molecules[1]], "b.xyz"),
        "test": write(frames[:1], "c.xyz"),
    }
    hvdtrain.train(samples.config("", tmp_path / "run", data=data, training={"epochs": 1}))
    both, crystal_alone = harness.records(tmp_path / "run")[-2:]
    assert both["stress_rmse"] == pytest.approx(crystal_alone["stress_rmse"]) and both["loss"] > 0
    assert "1 frames have a stress or virial but no periodic cell" in caplog.text and "skipped" not in caplog.text


def lone(symbol, energy, **info):
    return Atoms(symbol, info={"energy": energy} | info)


def test_a_one_atom_crystal_is_trained_on_and_an_isolated_atom_is_a_reference(check, write, frames, random, caplog):
    crystal = samples.labelled(bulk("Cu", a=3.7), random)
    report = check(write([lone("Cu", -0.25, config_type="IsolatedAtom"), crystal, *frames]))["train"]
    assert (report["frames"], report["atoms_per_frame"]["min"], report["reference_energies"]["Cu"]) == (7, 1, -0.25)
    assert "from isolated atoms in data.train: Cu -0.25" in caplog.text
    assert "from a least-squares fit: Au" in caplog.text


def test_reference_energies_from_the_config_a_file_or_a_fit(write, frames):
    path = write([lone("Cu", 7.0, config_type="isolated_atom"), *frames])

    def references(source):
        return load(path, reference_energies=source).statistics.reference_energies("default")

    assert references({"Cu": -1, "Au": -2, "H": 5}) == [-1, -2]
    assert references(write([lone("Au", -4.0), lone("Cu", -3.0)], "atoms.xyz")) == [-3, -4]
    fractions = [[(atoms.symbols == symbol).mean() for symbol in ("Cu", "Au")] for atoms in frames]
    assert_close(references("fit"), np.linalg.lstsq(fractions, [a.info["energy"] / 4 for a in frames])[0].tolist())
    with pytest.raises(InputError, match=r"atoms.xyz, frame 1 gives an isolated Cu atom -2.0 eV"):
        references(write([lone("Cu", -3.0), lone("Cu", -2.0)], "atoms.xyz"))


def test_reference_energies_far_from_the_data_are_flagged(check, write, frames, caplog):
    check(write(frames), "data.reference_energies={Cu: -4000, Au: -3}", "data.units.energy=eV")
    assert "reference energies are far from the data" in caplog.text


def test_one_composition_and_huge_totals_keep_a_millielectronvolt_in_float32(write, tmp_path):
    frames = [samples.dimer(distance) for distance in (2.0, 2.6)]
    for atoms, energy in zip(frames, (-1e6, -1e6 + 1e-3), strict=True):
        atoms.info["energy"] = energy
    config = samples.config(
        "",
        tmp_path / "run",
        dtype="float32",
        data={"train": write(frames), "validation": 0, "test": []},
        loss={"energy": 1e6, "forces": 0, "stress": 0},
        model={"preset": None},  # which converges on two frames in these few steps
        training={"epochs": 150, "ema_decay": 0},
    )
    calculator = hvdtrain.Calculator(hvdtrain.train(config).model, device="cpu")
    assert [calculator.get_potential_energy(atoms) + 1e6 for atoms in frames] == pytest.approx([0, 1e-3], abs=1e-4)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_an_element_that_training_lacks_is_named_with_file_and_frame(write, frames, split):
    frames[5].symbols[2] = "Xe"
    with pytest.raises(InputError, match=r"b.xyz, frame 2: the element Xe is not in the training data"):
        load(write(frames[:3]), **{split: write(frames[3:], "b.xyz")})


def test_nothing_to_read(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "empty.xyz").touch()
    (tmp_path / "photo").write_bytes(bytes(range(256)))
    cases = {"empty.xyz": "is empty", "*.traj": "No file matches", "folder": "holds no data", "photo": "not recognised"}
    for name, message in cases.items():
        with pytest.raises(InputError, match=message) as error:
            load(tmp_path / name)
        assert name in str(error.value)


def test_common_remarks_do_not_hide_a_warning_about_units(check, write, frames, tmp_path, caplog):
    frames[5].arrays["forces"] *= 23
    for number, atoms in enumerate(frames):
        path = write([atoms], f"{number}.xyz")
        path.write_text(path.read_text().rstrip())
    check(tmp_path / "*.xyz", "data.units.energy=eV")
    assert "5.xyz: forces are typically" in caplog.text and "3 more files" in caplog.text


def test_reference_energies_that_the_compositions_leave_open_are_named(check, write, frames, caplog):
    check(write(frames))
    assert "do not determine" not in caplog.text
    for atoms in frames[:2]:
        atoms.symbols = "H2O2"
    check(write(frames))
    assert "do not determine the reference energies of H, O. " in caplog.text


def test_stated_units_are_followed_unless_their_entry_in_per_file_says_otherwise(check, write, frames, caplog):
    for atoms in frames:
        atoms.info |= {"Energy-Unit": "meV", "forces_unit": "eV/nm", "stress-unit": "GPa"}
    in_ev, stated = expected(frames[0]), stored(load(write(frames)).train)[0]
    for name, factor in {"energy": 1e-3, "forces": 0.1, "stress": units.GPa}.items():
        assert_close(stated[name], in_ev[name] * factor)
    report = check(write(frames), "data.per_file={a.xyz: {units: {forces: eV/A}}}")["train"]
    assert report["forces_rms"] == pytest.approx(np.sqrt(np.mean([atoms.arrays["forces"] ** 2 for atoms in frames])))
    assert "forces unit as eV/nm, but the config has them read in eV/A" in caplog.text
    assert "energy in meV, stress in GPa" in caplog.text


@pytest.mark.parametrize(("key", "values"), [("charge", (0, -1)), ("spin", (1, 3))])
def test_frames_of_different_charge_or_spin_are_announced(check, write, frames, caplog, key, values):
    for atoms in frames:
        atoms.info[key] = values[0]
    check(write([lone("Cu", -1, config_type="IsolatedAtom", **{key: values[1]}), *frames]))
    assert "as inputs" not in caplog.text
    frames[2].info[key] = values[1]
    check(write(frames))
    assert re.search(f"as inputs: .*{key} {values[1]}", caplog.text)


def test_unreadable_files_are_named_and_can_be_skipped(check, write, frames, tmp_path, caplog):
    for number in range(5):
        (tmp_path / f"runs/{number}").mkdir(parents=True)
        write(frames, f"runs/{number}/a.xyz")
    (tmp_path / "runs/1/a.xyz").write_text((tmp_path / "runs/1/a.xyz").read_text()[:-90])
    (tmp_path / "runs/3/a.xyz").write_text("")
    with pytest.raises(InputError, match=r"1/a.xyz, frame 5: .*cut short.*data.skip_unreadable: true"):
        load(tmp_path / "runs")
    for _ in range(2):  # the second time from the cache
        caplog.clear()
        assert check(tmp_path / "runs", "data.skip_unreadable=true")["train"]["frames"] == 18
        assert re.findall(r"Left out: \S+runs/(\d)", caplog.text) == ["1", "3"]
