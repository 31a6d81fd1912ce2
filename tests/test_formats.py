"""The readers other than extended XYZ, on generated files and on real ones."""

import gzip
import io
import pickle
import random
import re
import shutil
import zipfile

import ase.db
import ase.io
import h5py
import numpy as np
import pytest
import torch
from ase import units
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress

import hvdtrain
from hvdtrain import InputError
from hvdtrain.data.store.cache import DataCache
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.runtime.ranks import SingleProcess
from tests import samples
from tests.data_tools import data_config, expected, load, stored
from tests.harness import assert_close

KCAL = units.kcal / units.mol


def trajectory(count=12, seed=0):
    """Frames with the same atoms and every label."""
    generator = np.random.RandomState(seed)
    frames = [samples.labelled(samples.crystal(generator), generator, stress=True) for _ in range(count)]
    for atoms in frames:
        atoms.symbols = "CuAuAuCu"
    return frames


def on_calculator(atoms):
    result = ase.Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc, constraint=FixAtoms([0, 1]))
    labels = {name: value for name, value in expected(atoms).items() if name in ("energy", "forces", "stress")}
    result.calc = SinglePointCalculator(result, **labels)
    return result


@pytest.mark.parametrize("ending", ["traj", "db", "aselmdb", "json"])
def test_ase_containers_keep_the_forces_on_fixed_atoms(tmp_path, ending):
    frames = trajectory()
    ase.io.write(tmp_path / f"a.{ending}", [on_calculator(atoms) for atoms in frames])
    path = (tmp_path / f"a.{ending}").rename(tmp_path / ("a.json" if ending == "json" else "no@name"))
    assert_close(stored(load(path).train), [expected(atoms) for atoms in frames])


def test_labels_in_a_databases_own_keys(tmp_path):
    frames = trajectory(3)
    with ase.db.connect(tmp_path / "a.db") as database:
        for atoms in frames:
            database.write(atoms, dft_energy=atoms.info["energy"], data={"REF_forces": atoms.arrays["forces"]})
    assert_close(stored(load(tmp_path / "a.db").train), [expected(atoms, stress=None) for atoms in frames])


ESPRESSO = """     Program PWSCF v.7.2 starts on  1Jan2024
     lattice parameter (alat)  =      10.0000  a.u.
     number of atoms/cell      =            2
     number of atomic types    =            1
     celldm(1)=  10.000000  celldm(2)=   0.000000  celldm(3)=   0.000000
     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.000000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   1.000000 )

     site n.     atom                  positions (alat units)
         1           Si  tau(   1) = (   0.0000000   0.0000000   0.0000000  )
         2           Si  tau(   2) = (   0.2500000   0.2500000   0.2500000  )

!    total energy              =     -15.50000000 Ry

     Forces acting on atoms (cartesian axes, Ry/au):

     atom    1 type  1   force =     0.01000000    0.00000000    0.00000000
     atom    2 type  1   force =    -0.01000000    0.00000000    0.00000000

          total   stress  (Ry/bohr**3)                   (kbar)     P=       14.71
   0.00010000   0.00000000   0.00000000         14.71      0.00      0.00
   0.00000000   0.00010000   0.00000000          0.00     14.71      0.00
   0.00000000   0.00000000   0.00010000          0.00      0.00     14.71

   JOB DONE.
"""


def test_quantum_espresso_output_keeps_its_own_units(tmp_path):
    (tmp_path / "scf.log").write_text(ESPRESSO)
    (frame,) = stored(load(tmp_path / "scf.log", units={"energy": "kcal/mol"}).train)
    assert frame["energy"] == pytest.approx(-15.5 * units.Ry)
    assert frame["forces"][0, 0] == pytest.approx(0.01 * units.Ry / units.Bohr)
    assert frame["stress"][0] == pytest.approx(-1.471 * units.GPa, rel=1e-3)
    (tmp_path / "scf.log").write_text(ESPRESSO.partition("     Forces")[0])
    with pytest.raises(InputError, match=r"scf.log, frame \d: .*cut short"):
        load(tmp_path / "scf.log")


def md17_arrays(frames):
    return [
        np.array([atoms.positions for atoms in frames]),
        frames[0].numbers,
        np.array([[atoms.info["energy"]] for atoms in frames]) / KCAL,
        np.array([atoms.arrays["forces"] for atoms in frames]) / KCAL,
    ]


@pytest.mark.parametrize("names", ["R z E F", "coords nuclear_charges energies forces"])
@pytest.mark.parametrize(("save", "order"), [(np.savez, "C"), (np.savez_compressed, "F")])
def test_md17_and_rmd17(tmp_path, names, save, order):
    frames = trajectory(4)  # as many frames as atoms
    arrays = {name: np.asarray(a, order=order) for name, a in zip(names.split(), md17_arrays(frames), strict=True)}
    save(tmp_path / "a.npz", **arrays, old_energies=np.zeros(4), name=np.array(b"test"))
    molecules = [expected(atoms, stress=None) | {"cell": np.zeros((3, 3)), "pbc": np.zeros(3)} for atoms in frames]
    assert_close(stored(load(tmp_path / "a.npz", units={"energy": "kcal/mol"}).train), molecules)


class Trap:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_nothing_is_ever_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    np.savez(tmp_path / "a.npz", **dict(zip("RzEF", md17_arrays(trajectory()), strict=True)), extra=np.array([trap]))
    (tmp_path / "b.traj").write_bytes(pickle.dumps(trap))
    torch.save(trap, tmp_path / "c.safetensors")
    write_deepmd(tmp_path / "d", trajectory(), "npy")
    np.save(tmp_path / "d/set.000/energy.npy", np.array([trap]))
    for name in ("a.npz", "b.traj", "c.safetensors", "d"):
        with pytest.raises(InputError, match=f"{name}.*pickl"):
            load(tmp_path / name)
    for name in ("b.traj", "c.safetensors"):
        with pytest.raises(InputError, match=f"{name}.*pickle"):
            hvdtrain.Calculator(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def write_deepmd(folder, frames, kind, type_map="Au\nCu\n"):
    folder.mkdir(parents=True)
    (folder / "type.raw").write_text("1\n0\n0\n1\n")
    if type_map:
        (folder / "type_map.raw").write_text(type_map)
    tables = {
        "coord": [atoms.positions.ravel() for atoms in frames],
        "box": [atoms.cell.array.ravel() for atoms in frames],
        "energy": [atoms.info["energy"] for atoms in frames],
        "force": [atoms.arrays["forces"].ravel() for atoms in frames],
        "virial": [-a.get_volume() * voigt_6_to_full_3x3_stress(a.info["stress"]).ravel() for a in frames],
    }
    for name, table in tables.items():
        if kind == "raw":
            np.savetxt(folder / f"{name}.raw", table)
        for place, part in enumerate(np.array_split(table, 2)) if kind == "npy" else ():
            (folder / f"set.00{place}").mkdir(exist_ok=True)
            np.save(folder / f"set.00{place}/{name}.npy", part)
    return folder


@pytest.mark.parametrize("kind", ["raw", "npy"])
@pytest.mark.parametrize("type_map", ["Au Cu", None, "Type_0 Type_1"])
def test_deepmd(tmp_path, kind, type_map):
    frames, settings = trajectory(), {}
    folder = write_deepmd(tmp_path / "system", frames, kind, type_map)
    if type_map != "Au Cu":
        with pytest.raises(InputError, match=r"type_map.raw .*data.type_map"):
            load(folder)
        settings = {"type_map": ["Au", "Cu"]}
    assert_close(stored(load(folder, **settings).train), [expected(atoms) for atoms in frames])


def test_deepmd_mixed_types_no_box_and_unequal_tables(tmp_path):
    folder = write_deepmd(tmp_path / "system", trajectory(2), "npy")
    np.save(folder / "set.000/real_atom_types.npy", [[0, 0, 1, -1]])
    (folder / "nopbc").touch()
    first, second = stored(load(folder).train)
    assert (first["numbers"].tolist(), second["numbers"].tolist()) == ([79, 79, 29], [29, 79, 79, 29])
    assert not first["pbc"].any() and "stress" not in first
    np.save(folder / "set.001/energy.npy", [])
    with pytest.raises(InputError, match=r"frame 1: energy.npy has fewer frames"):
        load(folder)


def write_mace(path, frames):
    """Every second frame has no stress, which MACE writes as zeros with a weight of zero."""
    with h5py.File(path, "w") as file:
        for place, atoms in enumerate(frames):
            group = file.create_group(f"config_batch_0/config_{place}")
            stress = voigt_6_to_full_3x3_stress(atoms.info["stress"]) * (place % 2)
            labels = {"energy": atoms.info["energy"], "forces": atoms.arrays["forces"], "stress": stress}
            group.update({f"properties/{name}": value for name, value in labels.items()})
            group.update({"properties/virials": np.zeros((3, 3)), "properties/dipole": "None", "weight": 2.0})
            weights = {"energy": 1.0, "forces": 3.0, "stress": place % 2, "virials": 0.0}
            group.update({f"property_weights/{name}": value for name, value in weights.items()})
            group.update(atomic_numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell.array)
            group.update(pbc=atoms.pbc, config_type="bulk")
    return path


def test_mace_hdf5(tmp_path):
    frames = trajectory()
    train = load(write_mace(tmp_path / "a.h5", frames)).train
    assert_close(stored(train), [expected(a, **({} if n % 2 else {"stress": None})) for n, a in enumerate(frames)])
    assert (train.column("weights")[1].tolist(), train.store.config_types) == ([2, 6, 2], ["bulk"])


def test_folders_globs_and_formats_mix_each_with_its_own_units(tmp_path, caplog):
    frames = trajectory(8)
    write_deepmd(tmp_path / "all/1/system", frames[:2], "npy")
    samples.write(tmp_path / "all/2.xyz", frames[2:4])
    (tmp_path / "all/notes.txt").write_text("3\nthings to do\n")
    ase.io.write(tmp_path / "x[1].traj", [on_calculator(atoms) for atoms in frames[4:6]])
    np.savez(tmp_path / "y.npz", **dict(zip("RzEF", md17_arrays(frames[6:]), strict=True)))
    patterns = [tmp_path / "all", tmp_path / "x[1].traj", tmp_path / "*.npz", tmp_path / "all/2.xyz"]
    train = load(patterns, per_file={"*.npz": {"units": {"energy": "kcal/mol"}}}).train
    assert_close(train.column("energy"), [atoms.info["energy"] for atoms in frames])
    assert "notes.txt" in caplog.text and "2.xyz is listed more than once" in caplog.text


@pytest.mark.parametrize("kind", ["npz", "raw", "npy", "h5"])
def test_random_damage_is_refused_or_read_but_never_crashes(tmp_path, kind):
    frames, generator, refused = trajectory(3), random.Random(0), 0
    if kind == "npz":
        np.savez(path := tmp_path / "a.npz", **dict(zip("RzEF", md17_arrays(frames), strict=True)))
    else:
        path = write_mace(tmp_path / "a.h5", frames) if kind == "h5" else write_deepmd(tmp_path / "a", frames, kind)
    files = sorted(file for file in tmp_path.rglob("*") if file.is_file())
    for _ in range(60):
        whole = (file := generator.choice(files)).read_bytes()
        place = generator.randrange(len(whole))
        # Flipped bytes inside HDF5 would test that library, not our reader.
        flipped = whole[:place] + bytes([generator.randrange(256)]) + whole[place + 1 :]
        file.write_bytes(whole[:place] if kind == "h5" else generator.choice([whole[:place], flipped]))
        try:
            load(path)
        except InputError as error:
            assert str(path) in str(error)
            refused += 1
        file.write_bytes(whole)
    assert refused > 20


def test_an_array_that_claims_a_huge_shape_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name, shape in (("R", (10**12, 10**12, 3)), ("z", (10**12,))):
            np.lib.format.write_array_header_1_0(
                header := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": shape}
            )
            archive.writestr(f"{name}.npy", header.getvalue())
    with pytest.raises(InputError, match="too large"):
        load(tmp_path / "a.npz")


def independent_reading(path):
    if path.suffix == ".npz":
        file = np.load(path)
        rows = zip(file["R"], file["E"], file["F"], strict=True)
        return [expected(ase.Atoms(file["z"], r), energy=e.item() * KCAL, forces=f * KCAL) for r, e, f in rows]
    result = []
    for atoms in ase.io.read(path, ":", format="extxyz" if "xyz" in path.suffix else None):
        found = atoms.info | atoms.arrays
        labels = {key.removeprefix("dft_"): value for key, value in found.items() if key.startswith("dft_")}
        if "force" in found:
            labels["forces"] = found["force"]
        if "virial" in found:
            labels["stress"] = full_3x3_to_voigt_6_stress(-np.reshape(found["virial"], (3, 3)) / atoms.get_volume())
        if path.name.startswith(("OUTCAR", "vasprun")):
            labels["energy"] = atoms.get_potential_energy(force_consistent=True)
        result.append(expected(atoms, **labels))
    return result


@pytest.mark.full
def test_every_real_file_equals_an_independent_reading(real_data):
    paths = [path for path in sorted(real_data.glob("*/*")) if path.parent.name != "licences"]
    assert len(paths) >= 18
    data = data_config("unused", keep_unconverged=True, per_file={"*.npz": {"units": {"energy": "kcal/mol"}}}).data
    for path in paths:
        store = DataCache(data, 5.0, SingleProcess()).open([str(path)])
        frames = stored(FrameSet(store, np.arange(len(store.index))))
        assert_close(frames, independent_reading(path), 1e-10, path.name)


def test_vasp_files_under_any_name_with_forces_on_fixed_atoms_and_cut_short(real_data, tmp_path):
    xml = (real_data / "formats/vasprun_selective_1.xml").read_bytes()
    (tmp_path / "a").write_bytes(gzip.compress(xml))
    block = re.search(r'<varray name="forces" >(.*?)</varray>', xml.decode("latin-1"), re.DOTALL)[1]
    forces = np.array(re.sub("</?v>", "", block).split(), dtype=float).reshape(-1, 3)
    assert_close(stored(load(tmp_path / "a").train)[0]["forces"], forces)

    outcar = shutil.copy(real_data / "formats/OUTCAR.sevennet_1", tmp_path / "b")
    assert len(load(outcar).train) == 1
    for whole, mark in ((xml, b'name="forces"'), (outcar.read_bytes(), b"TOTAL-FORCE")):
        (tmp_path / "cut").write_bytes(whole[: whole.rindex(mark) + 500])
        with pytest.raises(InputError, match=r"cut, frame \d+: .*cut short"):
            load(tmp_path / "cut")


def test_a_labels_own_weight_in_a_trajectory(tmp_path):
    frames = [on_calculator(atoms) for atoms in trajectory(2)]
    frames[1].info["config_forces_weight"] = 0.0
    ase.io.write(tmp_path / "a.traj", frames)
    assert ["forces" in frame for frame in stored(load(tmp_path / "a.traj").train)] == [True, False]


def test_an_npz_with_a_cell_in_capitals_is_periodic_and_a_short_label_is_refused(tmp_path):
    arrays = dict(zip("RzEF", md17_arrays(trajectory(3)), strict=True)) | {"CELL": 4 * np.eye(3), "PBC": [1, 1, 0]}
    np.savez(tmp_path / "a.npz", **arrays)
    train = load(tmp_path / "a.npz", units={"energy": "kcal/mol"}).train
    assert train.column("pbc").tolist() == [[True, True, False]] * 3
    np.savez(tmp_path / "a.npz", **arrays, stress=np.zeros((2, 6)))
    with pytest.raises(InputError, match="stress does not have a numeric row for each"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("pattern", ["md/**/*.xyz", "md/", "*.xyz"])
def test_per_file_patterns_match_what_the_same_glob_reads(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "md/deep").mkdir(parents=True)
    for name in ("md/a.xyz", "md/deep/b.xyz"):
        samples.write(tmp_path / name, trajectory(1))
    train = load("md/**/*.xyz", per_file={pattern: {"units": {"energy": "meV"}}}).train
    assert_close(train.column("energy"), [trajectory(1)[0].info["energy"] / 1000] * 2)
