"""The readers of the DFT codes' output against dpdata and cclib. The files in cases/ are synthetic."""

from pathlib import Path

import numpy as np
import pytest
from ase.data import atomic_numbers
from ase.stress import voigt_6_to_full_3x3_stress
from ase.units import Bohr, Hartree

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats
from tests.harness import require

CASES = Path(__file__).parent / "cases"


def converged_frames(path):
    return [frame for frame in formats.read(path, ReadingConfig()) if not frame.unconverged]


def assert_near(ours, theirs):
    """Up to the digits in which the packages' physical constants differ."""
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-6)


def assert_like_dpdata(frames, path, kind):
    require("dpdata")
    import dpdata

    system = dpdata.LabeledSystem(str(path), fmt=kind).data
    numbers = [atomic_numbers[system["atom_names"][index]] for index in system["atom_types"]]
    assert len(frames) == len(system["energies"])
    for step, frame in enumerate(frames):
        assert frame.numbers.tolist() == numbers
        assert frame.values["energy"] == pytest.approx(system["energies"][step], rel=5e-8, abs=1e-7)
        rotation = np.eye(3)
        if frame.pbc.any():  # dpdata turns a cell until it is triangular
            rotation = np.linalg.solve(frame.cell, system["cells"][step])
            assert_near(rotation @ rotation.T, np.eye(3))
        assert_near(frame.positions @ rotation, system["coords"][step])
        assert_near(frame.arrays["forces"] @ rotation, system["forces"][step])
        assert ("stress" in frame.values) == ("virials" in system)
        if "virials" in system:
            stress = np.array(frame.values["stress"])
            stress = voigt_6_to_full_3x3_stress(stress) if stress.size == 6 else stress
            virial = -stress * abs(np.linalg.det(frame.cell))
            # The tensor in vasprun.xml is symmetric only up to the noise in its last digits.
            np.testing.assert_allclose(rotation.T @ virial @ rotation, system["virials"][step], rtol=1e-6, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("outputs/vasp/6362_OUTCAR", "vasp/outcar"),
        ("data/formats/OUTCAR.sevennet_1", "vasp/outcar"),
        ("data/formats/vasprun_selective_1.xml", "vasp/xml"),
        ("outputs/gaussian/methane.gaussianlog", "gaussian/log"),
        ("outputs/gaussian/aimd_gaussian_CH4_output", "gaussian/md"),
        ("outputs/gaussian/noncoveraged.gaussianlog", "gaussian/log"),
        ("outputs/cp2k/2025_output", "cp2k/output"),
    ],
)
def test_real_files_against_dpdata(real_data, name, kind):
    path = real_data.parent / name
    assert_like_dpdata(converged_frames(path), path, kind)


@pytest.mark.filterwarnings("ignore:The following structures were unconverged")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("outcar-damaged-contcar/OUTCAR", "vasp/outcar"),
        ("outcar-on-the-fly-ml/OUTCAR", "vasp/outcar"),
        ("outcar-unconverged-vasp5/OUTCAR", "vasp/outcar"),
        ("outcar-unconverged-vasp6/OUTCAR", "vasp/outcar"),
        ("gaussian-link1/water.log", "gaussian/md"),
        ("cp2k-output/cp2k.out", "cp2k/output"),
    ],
)
def test_synthetic_files_against_dpdata(name, kind):
    assert_like_dpdata(converged_frames(CASES / name), CASES / name, kind)


def test_vasprun_against_dpdata_which_drops_a_step_that_converges_in_its_last_iteration(real_data):
    path = real_data.parent / "outputs/vasp/vasprun.h2o.md.conv.xml"
    assert_like_dpdata(converged_frames(path)[1:], path, "vasp/xml")


@pytest.mark.parametrize("name", ["methane.gaussianlog", "aimd_gaussian_CH4_output"])
def test_gaussian_against_cclib(real_data, name):
    require("cclib")
    import cclib

    path = real_data.parent / "outputs/gaussian" / name
    frames, parsed = converged_frames(path), cclib.io.ccread(str(path))
    assert [frame.values["energy"] for frame in frames] == pytest.approx(parsed.scfenergies, rel=5e-8)
    for frame, positions, forces in zip(frames, parsed.atomcoords[: len(frames)], parsed.grads, strict=True):
        assert frame.numbers.tolist() == parsed.atomnos.tolist()
        assert (frame.values["total_charge"], frame.values["spin_multiplicity"]) == (parsed.charge, parsed.mult)
        # cclib prefers the standard orientation, so only products that no rotation changes are compared.
        ours = np.vstack([frame.positions - frame.positions[0], frame.arrays["forces"]])
        theirs = np.vstack([positions - positions[0], forces * Hartree / Bohr])
        np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=1e-5)
