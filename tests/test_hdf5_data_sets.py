"""Data sets in HDF5: SPICE, ANI, COMP6 and DeePMD."""

import ase.db
import ase.io
import h5py
import numpy as np
import pytest
from ase import units
from ase.stress import voigt_6_to_full_3x3_stress

from hvdtrain import InputError
from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats
from hvdtrain.runtime.errors import FrameError
from tests.data_set_tools import crystals, read, stack
from tests.data_tools import expected, load, stored
from tests.harness import assert_close


def test_spice_has_gradients_in_its_stated_units_and_charges_in_its_smiles(tmp_path):
    frames = crystals(periodic=False)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        for name, smiles in {"a": "[O-:1][Mg+2:2][O:3]-[Mg++]", "b": "[O:1]-[Mg:2]"}.items():
            group = file.create_group(name)
            group.update(atomic_numbers=frames[0].numbers, smiles=[smiles])
            group["conformations"] = stack(frames, "positions") / 10
            group["conformations"].attrs["units"] = "nanometers"
            group["dft_total_energy"] = stack(frames, "energy") / units.Hartree
            group["formation_energy"] = np.ones(3)
            group["dft_total_gradient"] = -stack(frames, "forces") * units.Bohr / units.Hartree
        file.create_group("c").update(atomic_numbers=[1], conformations=[], dft_total_energy=[])  # as in SPICE 2
    assert_close(read(path)[0], list(map(expected, frames * 2)))
    assert read(path, keys={"energy": "formation_energy"})[0][0]["energy"] == pytest.approx(27.211386)
    assert [frame.values["total_charge"] for frame in formats.read(path, ReadingConfig())] == [3] * 3 + [0] * 3


def test_ani_takes_one_level_of_theory_and_leaves_out_what_it_lacks(tmp_path):
    frames = crystals(periodic=False)
    energies, forces = (stack(frames, name) / units.Hartree for name in ("energy", "forces"))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        group = file.create_group("Mg2O2")
        group.update(atomic_numbers=frames[0].numbers.astype("u1"), coordinates=stack(frames, "positions"))
        group.update({"wb97x_dz.energy": energies, "wb97x_dz.forces": forces * [[[1]], [[np.nan]], [[1]]]})
        group.update({"wb97x_tz.energy": 2 * energies, "wb97x_tz.forces": 2 * forces})
        group.update({"ccsd(t)_cbs.energy": energies * [np.nan, 3, np.nan], "hf_qz.energy": energies * np.nan})
    found, remarks = read(path)
    assert_close(found, [expected(frames[0]), expected(frames[1], forces=None), expected(frames[2])])
    assert "level wb97x_dz.energy" in remarks and "wb97x_tz.energy" in remarks
    doubled = [expected(a, energy=2 * a.info["energy"], forces=2 * a.arrays["forces"]) for a in frames]
    for keys in ({"energy": "wb97x_tz.energy"}, {"forces": "wb97x_tz.forces"}):
        assert_close(read(path, keys=keys)[0], doubled)
    coupled_cluster = load(path, loss={"forces": 0}, keys={"energy": "ccsd(t)_cbs.energy"}).train
    assert_close(stored(coupled_cluster), [expected(frames[1], energy=3 * frames[1].info["energy"], forces=None)])
    for key, problem in {"wb97x.energy": "no wb97x.energy, but .*wb97x_dz", "hf_qz.energy": "no number"}.items():
        with pytest.raises(FrameError, match=problem):
            read(path, keys={"energy": key})


@pytest.mark.parametrize("sign", [1, -1])
def test_comp6s_gradients_under_the_name_of_forces(real_data, tmp_path, sign):
    frames = ase.io.read(real_data / "acac/train_300K.xyz", ":40")
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        group = file.create_group("set/molecule")
        group.update(species=np.array(list(frames[0].symbols), "S"), coordinates=stack(frames, "positions"))
        group["forces"] = sign * stack(frames, "forces") / units.Hartree
    found, remarks = read(path)
    assert_close([frame["forces"] for frame in found], list(stack(frames, "forces")))
    assert ("sign is reversed" in remarks) == (sign < 0)
    with pytest.raises(InputError, match="their sign is wrong"):
        load(path, loss={"energy": 0}, keys={"forces": "forces" if sign < 0 else "-forces"})


def test_a_sign_that_neither_the_layout_nor_the_bonds_settle_is_refused(tmp_path):
    frames = crystals(periodic=False)
    for name, group_name in {"like-comp6.h5": "set/molecule", "flat.h5": "molecule"}.items():
        with h5py.File(tmp_path / name, "w") as file:
            group = file.create_group(group_name)
            group.update(species=np.array(list(frames[0].symbols), "S"), coordinates=stack(frames, "positions"))
            group.update(energies=stack(frames, "energy"), forces=stack(frames, "forces") / units.Hartree)
    with pytest.raises(InputError, match=r"like-comp6.h5: .*do not settle the sign.*forces: -forces"):
        load(tmp_path / "like-comp6.h5")
    for name, settings, sign in [
        ("like-comp6.h5", {"keys": {"forces": "forces"}}, 1),
        ("like-comp6.h5", {"keys": {"forces": "-forces"}}, -1),
        ("flat.h5", {"units": {"energy": "kcal/mol", "forces": "eV/A"}}, 1),  # meant for other files
    ]:
        forces = [frame["forces"] for frame in stored(load(tmp_path / name, **settings).train)]
        assert_close(forces, list(sign * stack(frames, "forces")))


def write_deepmd(group, frames, names=("coord", "box", "energy", "force", "virial")):
    group.update({"type.raw": [1, 0, 0, 1], "type_map.raw": np.array(["O", "Mg"], "S")})
    for place, atoms in enumerate(frames):
        virial = -atoms.get_volume() * voigt_6_to_full_3x3_stress(atoms.info["stress"])
        tables = atoms.positions, atoms.cell.array, atoms.info["energy"], atoms.arrays["forces"], virial
        group.update({f"set.{place:03}/{n}.npy": np.reshape(t, (1, -1)) for n, t in zip(names, tables, strict=True)})


def test_deepmd_systems_at_any_depth_with_old_names_and_without_a_box(tmp_path):
    frames = crystals(4)
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        write_deepmd(file.create_group("a/deep/down"), frames[:2])
        write_deepmd(file.create_group("b"), frames[2:3], ("coords", "cells", "energies", "forces", "virials"))
        write_deepmd(file.create_group("c"), frames[3:])
        file["c/nopbc"], file["a/loop"], file["twice"] = True, file["a"], h5py.SoftLink("/b")
    assert_close(read(path)[0], list(map(expected, [*frames[:3], without_cell(frames[3])])))
    with h5py.File(path, "w") as file:
        write_deepmd(file, frames)
        del file["type_map.raw"]
    assert_close(read(path, type_map=["O", "Mg"])[0], list(map(expected, frames)))
    with pytest.raises(FrameError, match=r"data\.type_map"):
        read(path)


def without_cell(atoms):
    result = atoms.copy()
    result.cell, result.pbc, result.info["stress"] = np.zeros(3), False, None
    return result


@pytest.mark.parametrize("way", ["link", "soft link", "mace", "storage", "virtual", "unwritten", "unknown"])
def test_hdf5_is_not_followed_into_other_files_nor_believed_about_its_size(tmp_path, way):
    other, name = str(tmp_path / "other.h5"), "set.000/energy.npy"
    with h5py.File(other, "w") as file:
        write_deepmd(file, crystals(1))
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        if way in ("mace", "unknown"):
            file["config_batch_0" if way == "mace" else "weights"] = (
                h5py.ExternalLink(other, "/") if way == "mace" else 1
            )
        elif way == "unwritten":
            file["species"] = [1]
            file.create_dataset("coordinates", (10**12, 1, 3), float, chunks=(10, 1, 3))
        else:
            write_deepmd(file, crystals(1))
            del file[name]
        if way == "link":
            file[name] = h5py.ExternalLink(other, name)
        elif way == "soft link":
            file["out"], file[name] = h5py.ExternalLink(other, "/"), h5py.SoftLink(f"/out/{name}")
        elif way == "storage":
            file.create_dataset(name, (1,), float, external=[(other, 0, 8)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((1, 1), float)
            layout[:] = h5py.VirtualSource(other, name, (1, 1))
            file.create_virtual_dataset(name, layout)
    problem = {"unwritten": "never written", "unknown": "none of the HDF5 layouts.*weights"}.get(way, "never followed")
    with pytest.raises(FrameError, match=problem):
        read(path)
