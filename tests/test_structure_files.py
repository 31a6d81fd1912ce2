"""Structures without labels are read through ASE. Outputs that hvdtrain cannot check are refused by name."""

import warnings

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats
from hvdtrain.runtime.errors import FrameError

STRUCTURES = {
    "POSCAR": "vasp",
    "a.vasp": "vasp",
    "XDATCAR": "vasp-xdatcar",
    "a.cif": "cif",
    "a.pdb": "proteindatabank",
    "a.gro": "gromacs",
    "a.xsf": "xsf",
    "a.gen": "gen",
    "a.cell": "castep-cell",
    "geometry.in": "aims",
    "a.data": "lammps-data",
}
UNREAD = {
    "detailed.out": ("Total energy:      -4.07 H     -110.75 eV\n", r"DFTB\+"),
    "xtb.out": ("     |           x T B           |\n", "xtb"),
    "a.txt": ("\n  ___ ___ ___ _ _ _  \n", "GPAW.*ase convert"),
    "a.nwo": ("  Northwest Computational Chemistry Package (NWChem) 7.0\n", "NWChem.*ase convert"),
    "gradient": ("$grad cartesian gradients\n", "Turbomole"),
    "a.geom": (" BEGIN header\n END header\n  -7.8E+001  -7.8E+001   <-- E\n", r"\.castep file"),
    "a.out": ("Results of some other program\n", "not recognised"),
    "a.log": ("Results of some other program\n", "not recognised"),
    "README.md": ("Notes\n", "not recognised"),
    "a.cif": ("Notes\n", "as cif|not recognised"),
    "POSCAR": ("MgO\n1.0\n4 0 0\n", "as vasp: it is damaged"),
}


def magnesia():
    return Atoms("MgO", [[0, 0, 0], [2, 0.1, 0.2]], cell=[4, 5, 6], pbc=True)


def read(path, **settings):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        frames = list(formats.read(path, ReadingConfig(**settings)))
    assert not caught
    return frames


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", STRUCTURES)
def test_structures_are_read_also_as_windows_saves_them(tmp_path, name, capsys):
    options = {"masses": True} if name == "a.data" else {}
    ase.io.write(path := tmp_path / name, magnesia(), STRUCTURES[name], **options)
    text = path.read_text()
    capsys.readouterr()
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        (frame,) = read(path)
        assert frame.numbers.tolist() == [12, 8] and frame.pbc.all()
        np.testing.assert_allclose(frame.positions, magnesia().positions, atol=1e-5)
        np.testing.assert_allclose(frame.cell, magnesia().cell, atol=1e-5)
        assert not (frame.values or frame.arrays or frame.findings)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", UNREAD)
def test_other_files_are_refused_in_our_words(tmp_path, name):
    text, message = UNREAD[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(FrameError, match=message) as refusal:
        read(tmp_path / name)
    assert not any(word in str(refusal.value) for word in ("Error", "empty"))


def test_a_structure_file_with_labels_is_refused(tmp_path):
    atoms = magnesia()
    atoms.calc = SinglePointCalculator(atoms, forces=np.ones((2, 3)))
    ase.io.write(tmp_path / "a.xsf", atoms)
    with pytest.raises(FrameError, match=r"holds energies or forces.*extended XYZ"):
        read(tmp_path / "a.xsf")


def test_lammps_types_without_masses_need_the_type_map(tmp_path):
    ase.io.write(path := tmp_path / "a.lmp", magnesia(), "lammps-data")
    with pytest.raises(FrameError, match=r"data\.type_map"):
        read(path)
    assert read(path, type_map=["Mg", "O"])[0].numbers.tolist() == [12, 8]


def test_pdb_elements_occupancies_and_cells_are_not_guessed(tmp_path):
    atom = "ATOM      1  CA  ALA A   1       1.000   2.000   3.000  1.00  0.00"
    path = tmp_path / "a.pdb"
    path.write_text(f"CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1\n{atom}           C\nEND\n")
    (frame,) = read(path)
    assert frame.numbers.tolist() == [6] and not frame.pbc.any()
    for line, problem in ((atom, "could be C or Ca"), (atom.replace(" 1.00 ", " 0.50 ") + "           C", "partly")):
        path.write_text(f"{line}\nEND\n")
        with pytest.raises(FrameError, match=problem):
            read(path)
