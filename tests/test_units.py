"""Units are known from the format, the file or the config, or else the file is refused."""

import copy
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from ase import units
from ase.build import bulk, molecule

from hvdtrain import InputError
from hvdtrain.config.loading import with_defaults
from hvdtrain.data.dataset import load_dataset
from hvdtrain.data.diagnosis import about_files
from hvdtrain.runtime.ranks import SingleProcess
from hvdtrain.targets import STRESS
from tests import samples
from tests.data_set_tools import KBAR, KCAL, TYPE_MAP, crystals, stack
from tests.data_tools import data_config, expected, load, stored
from tests.harness import assert_close
from tests.test_data_sets import dump_text, fitsnap_text, n2p2_text

MD17 = ("R", "z", "E", "F")
RMD17 = ("coords", "nuclear_charges", "energies", "forces")


def load_as_old_run(train, **settings):
    config = with_defaults(data_config(train, **settings), {"data.old_rules": True})
    return load_dataset(config, SingleProcess())


def energies(dataset):
    return dataset.train.column("energy")


def save_npz(path, names, **more):
    frames = crystals(periodic=False)
    arrays = stack(frames, "positions"), frames[0].numbers, stack(frames, "energy"), stack(frames, "forces")
    np.savez(path, **dict(zip(names, arrays, strict=True)), **more)
    return path


def write_stating(path, **stated):
    frames = crystals()
    for atoms in frames:
        atoms.info |= stated
    return samples.write(path, frames)


def test_real_rmd17_is_read_in_kcal_per_mol_and_bare_md17_is_refused(real_data):
    path = real_data.parent / "benchmarks/rmd17/rmd17_aspirin_test_01.npz"
    train, arrays = load(path).train, np.load(path)
    np.testing.assert_allclose(train.column("energy"), arrays["energies"] * 0.0433641, rtol=1e-6)
    assert train.force_rms() == pytest.approx(np.sqrt(np.mean(arrays["forces"] ** 2)) * 0.0433641, rel=1e-6)
    with pytest.raises(InputError, match=r"ethanol.npz: .*no energy unit.*data.units.energy.*kcal/mol"):
        load(real_data / "formats/ethanol.npz")


def test_which_npz_files_have_a_known_unit(tmp_path):
    numbers, path = stack(crystals(periodic=False), "energy"), tmp_path / "a.npz"
    assert_close(energies(load(save_npz(path, RMD17, old_energies=numbers * 1.001))), numbers * KCAL)
    assert_close(energies(load_as_old_run(path)), numbers)
    assert_close(energies(load(save_npz(path, MD17, e_unit="kcal/mol", r_unit="Ang"))), numbers * KCAL)
    for names, more in [(MD17, {}), (MD17, {"e_unit": ""}), (RMD17, {}), (RMD17, {"old_energies": numbers / KCAL})]:
        with pytest.raises(InputError, match="no energy unit"):
            load(save_npz(path, names, **more), skip_unreadable=True)
        assert_close(energies(load(path, units={"energy": "eV"})), numbers)


def test_n2p2_is_refused_until_the_config_names_its_units(tmp_path):
    (path := tmp_path / "input.data").write_text(n2p2_text(crystals()))
    for given in ({}, {"energy": "Hartree"}, {"length": "Bohr"}):
        with pytest.raises(InputError, match=r"input.data: .*data.units.energy and data.units.length"):
            load(path, units=given)
        assert_close(stored(load_as_old_run(path, units=given).train), [expected(a, stress=None) for a in crystals()])


def test_a_dump_needs_a_unit_and_its_own_beats_the_general_one(tmp_path):
    path, settings, forces = tmp_path / "a.dump", TYPE_MAP | {"loss": {"energy": 0}}, crystals()[0].arrays["forces"]
    path.write_text(dump_text(crystals()))
    with pytest.raises(InputError, match=r"a.dump: .*state no units.*dump_modify units yes"):
        load(path, **settings)
    assert_close(stored(load_as_old_run(path, **settings).train)[0]["forces"], forces)
    path.write_text(dump_text(crystals(), style="real"))
    assert_close(stored(load(path, units={"forces": "Hartree/Bohr"}, **settings).train)[0]["forces"], forces * KCAL)
    path.write_text(dump_text(crystals(), "type element", ["1 C", "2 C", "2 C", "1 C"], style="metal"))
    with pytest.raises(InputError, match=r"all named C.*data.type_map"):
        load(path, loss={"energy": 0})


def test_a_file_wins_over_all_but_its_own_entry(tmp_path):
    files = [write_stating(tmp_path / "a.xyz"), write_stating(tmp_path / "b.xyz", energy_unit="meV")]
    numbers, general = stack(crystals(), "energy"), {"units": {"energy": "kcal/mol"}}
    assert_close(energies(load(files, **general)), np.r_[numbers * KCAL, numbers / 1000])
    assert_close(energies(load_as_old_run(files, **general)), np.r_[numbers * KCAL, numbers * KCAL])
    entry = {"b.xyz": {"units": {"energy": "eV"}}}
    assert_close(energies(load(files, per_file=entry, **general)), np.r_[numbers * KCAL, numbers])

    (path := tmp_path / "fitsnap.json").write_text(fitsnap_text(crystals()))
    assert_close(energies(load(path, **general)), numbers)
    assert_close(energies(load(path, per_file={"*.json": {"units": {"energy": "eV"}}})), numbers / units.Hartree)


def test_a_file_that_contradicts_the_general_units_must_state_them_all(tmp_path):
    general = {"units": {"energy": "Hartree", "length": "Bohr", "forces": "Hartree/Bohr"}}
    with pytest.raises(InputError, match=r"none for their length.*data.per_file"):
        load(write_stating(tmp_path / "a.xyz", energy_unit="eV"), **general)
    path = write_stating(tmp_path / "a.xyz", energy_unit="eV", length_unit="Angstrom")
    assert_close(stored(load(path, **general).train), list(map(expected, crystals())), 1e-7)


def test_each_setting_comes_from_the_first_entry_that_has_it(tmp_path):
    path, numbers = write_stating(tmp_path / "a.xyz", other=7.0), stack(crystals(), "energy")
    entries = {"a.xyz": {"head": "pbe"}, "*.xyz": {"units": {"energy": "meV"}}, "a.*": {"units": {"energy": "Ry"}}}
    dataset = load(path, per_file=entries)
    assert list(dataset.train.by_head()) == ["pbe"]
    assert_close(energies(dataset), numbers / 1000)
    assert_close(energies(load_as_old_run(path, per_file=entries)), numbers)
    more = {"*": {"keys": {"energy": "other"}, "units": {"forces": "eV/A"}}}
    first = stored(load(path, per_file=entries | more).train)[0]
    assert_close([first["energy"], first["forces"]], [0.007, crystals()[0].arrays["forces"]], 1e-7)
    with pytest.raises(InputError, match="open whether its length is in Bohr"):
        load(path, per_file=entries | {"*": {"units": {"energy": "Hartree", "length": "Bohr"}}})


def test_a_pattern_must_match_a_file(tmp_path):
    (tmp_path / "md").mkdir()
    write_stating(tmp_path / "md/a.xyz")
    entries = {"a.xyz": {"weight": 2}, f"{tmp_path}/md": {"head": "pbe"}}
    assert list(load(tmp_path, per_file=entries).train.by_head()) == ["pbe"]
    entries["*.npz"] = {"units": {"energy": "kcal/mol"}}
    with pytest.raises(InputError, match=r"pattern \*.npz, which matches no file"):
        load(tmp_path, per_file=entries)
    assert len(load_as_old_run(tmp_path, per_file=entries).train) == 3


@pytest.mark.parametrize(
    ("quantity", "factor", "setting", "right", "usual"),
    [
        ("forces", 1 / KCAL, "energy", "kcal/mol", "eV"),
        ("stress", 1 / units.GPa, "stress", "GPa", "eV/A^3"),
        ("positions", 1 / 10, "length", "nm", "Angstrom"),
        ("positions", 1 / units.Bohr, "length", "Bohr", "Angstrom"),
    ],
)
def test_impossible_sizes_are_refused_until_the_unit_is_named(tmp_path, quantity, factor, setting, right, usual):
    water, random = molecule("H2O", vacuum=2, pbc=True), np.random.RandomState(0)
    water.info = {"energy": -14.0, "stress": random.normal(size=6) / 100}
    water.arrays["forces"] = random.normal(size=(3, 3))
    written = copy.deepcopy(water)
    if quantity == "positions":
        written.set_cell(water.cell * factor, scale_atoms=True)
    else:
        (written.info | written.arrays)[quantity] *= factor
    path = samples.write(tmp_path / "a.xyz", [written])
    with pytest.raises(InputError, match=rf"a.xyz states no unit, .*data.units.{setting} "):
        load(path)
    assert_close(stored(load(path, units={setting: right}).train)[0][quantity], expected(water)[quantity], 1e-6)
    for dataset in (load(path, units={setting: usual}), load_as_old_run(path)):
        assert_close(stored(dataset.train)[0][quantity], expected(written)[quantity], 1e-6)


def test_long_distances_that_are_real_are_not_taken_for_bohr(tmp_path):
    stretched = molecule("N2")
    stretched.positions *= 2.2
    for number, atoms in enumerate([bulk("Ar", cubic=True), bulk("Cs").repeat(2), stretched]):
        atoms.info["energy"] = -1.0
        assert len(load(samples.write(tmp_path / f"{number}.xyz", [atoms]), loss={"forces": 0}).train) == 1


def test_energies_far_from_the_references_are_refused_until_the_unit_is_named(tmp_path):
    path, far = write_stating(tmp_path / "a.xyz"), {"Mg": -5440, "O": -2040}
    assert len(load(path, reference_energies={"Mg": 0, "O": 0}).train) == 3
    assert len(load(path, reference_energies=far, units={"energy": "eV"}).train) == 3
    with pytest.raises(InputError, match=r"a.xyz states no unit.* 3,73\d eV/atom"):
        load(path, reference_energies=far)


def test_a_stress_of_zeros_is_no_label(tmp_path):
    frames = crystals()
    frames[1].info["stress"] *= 0
    path = samples.write(tmp_path / "a.xyz", frames)
    assert load(path).train.has(STRESS).tolist() == [True, False, True]
    assert load_as_old_run(path).train.has(STRESS).all()


def test_nbmotaws_stress_is_named_and_the_named_setting_reads_it(real_data):
    path = real_data.parent / "benchmarks/nbmotaw/train/W_Elastic.json.gz"
    dataset = load(path)
    assert not dataset.train.has(STRESS).any()
    assert "`data.units.stress: -kbar` reads it" in " ".join(about_files(dataset.stores))

    train = load(path, units={"stress": "-kbar"}).train
    first = json.loads(gzip.decompress(path.read_bytes()))[0]["outputs"]["stress"]
    assert train.column("stress")[0, :3] == pytest.approx(-KBAR * np.array(first[:3]))
    # Each component of the stress must rise with the same component of the strain, which checks sign and order.
    metric = np.einsum("nki,nkj->nij", train.column("cell"), train.column("cell"))
    for place, (row, column) in enumerate([(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]):
        assert np.corrcoef(metric[:, row, column], train.column("stress")[:, place])[0, 1] > 0.7


def test_only_its_own_entry_changes_the_units_of_a_format_that_is_in_ev_by_custom():
    path = Path(__file__).parent / "cases/deepmd-hdf5/data.hdf5"
    general = load(path, units={"energy": "meV"}).train.column("energy")
    special = load(path, per_file={"*.hdf5": {"units": {"energy": "meV"}}}).train.column("energy")
    assert general.any() and special == pytest.approx(general / 1000)
