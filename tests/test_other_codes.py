"""The outputs of CASTEP, FHI-aims, ORCA and ABINIT. The texts are synthetic imitations; ASE ships real ones."""

import re
import shutil
from pathlib import Path

import ase
import ase.io
import numpy as np
import pytest
from ase.units import Bohr, Hartree

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.findings import Kind
from hvdtrain.data.reading.folders import search_folder
from hvdtrain.runtime.errors import FrameError
from tests import harness

CASES = Path(__file__).parent / "cases"
ASE_DATA = Path(ase.__file__).parent / "test" / "testdata"
CASTEP = (CASES / "castep-materials-studio/MgO.castep").read_text()
CASTEP_MD = (CASES / "castep-md-closing-stress/MgO.castep").read_text()
AIMS = (CASES / "aims-periodic-md/aims.out").read_text()
ORCA = (CASES / "orca-without-charge-sum/oh.out").read_text()
CASTEP_ENERGY = "Final energy =   -2125.310000000     eV\n"
ORCA_END = "                             ****ORCA TERMINATED NORMALLY****\n"
ORCA_JOB = ORCA[ORCA.index("-----") : ORCA.index(ORCA_END)]

ABINIT_ECHO = """
.Version 9.6.2 of ABINIT
 -outvars: echo values of preprocessed input variables --------
            acell      8.0000000000E+00  9.0000000000E+00  1.0000000000E+01 Bohr
       cellcharge1     0.00000000E+00
       cellcharge2     1.00000000E+00
            natom           2
           ntypat           2
            rprim      1.0  0.0  0.1
                       0.0  1.0  0.0
                       0.0  0.0  1.0
            typat      2  1
            znucl        8.00000   12.00000

================================================================================
"""
ABINIT_STRESS = """
 Cartesian components of stress tensor (hartree/bohr^3)
  sigma(1 1)=  1.00000000E-04  sigma(3 2)=  4.00000000E-04
  sigma(2 2)=  2.00000000E-04  sigma(3 1)=  5.00000000E-04
  sigma(3 3)=  3.00000000E-04  sigma(2 1)=  6.00000000E-04
"""
ABINIT_SUMMARY = f"""
 ----iterations are completed or convergence reached----
 cartesian coordinates (angstrom) at end:
    1      0.00000000000000     0.00000000000000     0.00000000000000
    2      2.00000000000000     0.10000000000000     0.00000000000000
 cartesian forces (eV/Angstrom) at end:
    1      0.30000000000000     0.20000000000000     0.10000000000000
    2     -0.30000000000000    -0.20000000000000    -0.10000000000000
--- !EnergyTerms
internal            : -1.69000000000000E+01
total_energy        : -1.70000000000000E+01
total_energy_eV     : -4.62593562417000E+02
...
--- !EnergyTermsDC
total_energy_dc     : -1.71000000000000E+01
...
{ABINIT_STRESS}"""
ABINIT_FAILURE = " scprqt:  WARNING -\n  nstep=   20 was not enough SCF cycles to converge;\n"
ABINIT_END = "== END DATASET(S) ====\n"


def abinit_step(distance, length):
    return f"""{ABINIT_STRESS}
---OUTPUT-----------------------------------------------------------------------
 Cartesian coordinates (xcart) [bohr]
  0.00000000000000E+00  0.00000000000000E+00  0.00000000000000E+00
  {distance:.14E}  0.00000000000000E+00  0.00000000000000E+00
 Cartesian forces (fcart) [Ha/bohr]; max,rms= 1.00000E-02 5.00000E-03 (free atoms)
  1.00000000000000E-02  3.00000000000000-101  0.00000000000000E+00
 -1.00000000000000E-02  0.00000000000000E+00  0.00000000000000E+00
 Real space primitive translations (rprimd) [bohr]
  {length:.14E}  0.00000000000000E+00  0.00000000000000E+00
  0.00000000000000E+00  9.00000000000000E+00  0.00000000000000E+00
  0.00000000000000E+00  0.00000000000000E+00  1.00000000000000E+01
 Total energy (etotal) [Ha]= {-distance:.14E}
"""


ABINIT = (
    f"{ABINIT_ECHO}== DATASET  1 ====\n{abinit_step(3.5, 8.0)}{ABINIT_FAILURE}{abinit_step(3.6, 8.1)}"
    f"{abinit_step(3.7, 8.2)}{ABINIT_SUMMARY}== DATASET  2 ====\n{ABINIT_SUMMARY}{ABINIT_END}"
)
OUTPUTS = {"castep": CASTEP_MD, "aims": AIMS, "orca": ORCA, "abinit": ABINIT}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "output").write_bytes(text.encode(encoding))
        return list(formats.read(tmp_path / "output", ReadingConfig()))

    return read


def changed(text, old, new, count=1):
    assert old in text
    return text.replace(old, new, count)


def energies(frames):
    return [frame.values.get("energy") for frame in frames]


def left_out(frame):
    """The labels that its findings take from a frame."""
    names = set()
    for finding in frame.findings:
        if finding.kind is not Kind.NOTE:
            names.update(finding.labels or ["all"])
    return names


def assert_same_labels(frame, atoms):
    assert frame.values["energy"] == pytest.approx(atoms.calc.results["free_energy"], abs=1e-6)
    np.testing.assert_allclose(frame.arrays["forces"], atoms.calc.results["forces"], atol=1e-9)


def real_output(name):
    if not (ASE_DATA / name).exists():
        pytest.skip("this ASE was installed without its real outputs")
    return ASE_DATA / name


def real_aims_output(name):
    """ASE has cut the first and last lines from its samples."""
    return f"Invoking FHI-aims ...\n{real_output(f'aims/{name}').read_text()}\nHave a nice day.\n"


@pytest.mark.parametrize("code", OUTPUTS)
def test_appended_runs_are_all_read_also_as_windows_saves_them(read, code):
    once = energies(read(OUTPUTS[code]))
    for encoding in ("utf-8-sig", "utf-16"):
        assert energies(read(2 * OUTPUTS[code].replace("\n", "\r\n"), encoding)) == 2 * once


@pytest.mark.parametrize("code", OUTPUTS)
def test_a_file_cut_anywhere_gives_true_frames_or_a_cure_that_works(read, code):
    text = OUTPUTS[code]
    whole = read(text)
    for size in range(100, len(text), 41):
        try:
            frames = read(text[:size])
        except FrameError as error:
            cure = re.search(r"head -n (\d+)", str(error))
            if not cure:
                continue
            frames = read("".join(text.splitlines(keepends=True)[: int(cure[1])]))
        assert energies(frames) == energies(whole)[: len(frames)]
        for frame, expected in zip(frames, whole, strict=False):
            np.testing.assert_array_equal(frame.positions, expected.positions)
            np.testing.assert_array_equal(frame.cell, expected.cell)
            np.testing.assert_array_equal(frame.arrays["forces"], expected.arrays["forces"])


def test_a_folder_gives_each_run_once(tmp_path):
    for code, text in OUTPUTS.items():
        (tmp_path / f"{code}.out").write_text(text)
    (tmp_path / "orca_trj.xyz").write_text("1\nCoordinates from ORCA-job orca E -75.5\nO 0 0 0\n")
    (tmp_path / "run.log").write_text(changed(ABINIT, " -outvars", " === Build Information ===\n -outvars"))
    shutil.copy(CASES / "out-file-not-empty/detailed.out", tmp_path)
    assert {path.stem for path in search_folder(tmp_path)[0]} == set(OUTPUTS)
    with pytest.raises(FrameError, match="ABINIT's log"):
        list(formats.read(tmp_path / "run.log", ReadingConfig()))


REFUSED = {
    "castep field": (CASTEP, CASTEP_ENERGY, "Applied Electric Field (eV/A/e)\n 0.0 0.0 0.1\n", "external electric"),
    "castep search": (CASTEP, CASTEP_ENERGY, " type of calculation : transition state search\n", "single points"),
    "castep energy unit": (CASTEP, CASTEP_ENERGY, "Final energy =   -78.1 Ha\n", "'Ha'"),
    "aims field": (AIMS, "  Input geometry:", "  homogeneous_field 0.0 0.0 0.1\n", "external field"),
    "aims force": (AIMS, "  Input geometry:", "    external_force 0.5 0 0\n", "external_force"),
    "aims ghost": (AIMS, "  Input geometry:", "  empty 0.0 0.0 1.0 O\n", "ghost"),
    "aims rpa": (AIMS, "  Input geometry:", "  total_energy_method rpa\n", "total_energy_method"),
    "orca field": (ORCA, "|  1>", "|  2> %scf EField 0.0, 0.0, 0.01 end\n", "external field"),
    "orca charges": (ORCA, "|  1>", '|  2> % pointcharges "a.pc"\n', "external charges"),
    "orca ghost": (
        ORCA,
        "Number of atoms",
        "  NO LB  ZA  FRAG\n   0 O  8.0000  0\n   1 H  0.0000  0\n\n",
        "ghost",
    ),
    "abinit field": (ABINIT, "            natom", "   efield  0.0  0.0  1.0E-03\n", "external field"),
    "abinit images": (ABINIT, "            natom", "   nimage  5\n", "several images"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_labels_that_are_not_those_of_the_atoms_are_refused(read, name):
    text, place, addition, cause = REFUSED[name]
    with pytest.raises(FrameError, match=cause):
        read(changed(text, place, addition + place))


def test_a_field_that_is_zero_or_in_a_comment_is_none(read):
    assert read(changed(AIMS, "  Input geometry:", "  homogeneous_field 0 0 0.0 # was 0.1\n  Input geometry:"))
    assert read(changed(ORCA, "|  1>", "|  2> # %scf efield 0, 0, 0.01 end\n|  1>"))


def test_castep_energy_has_smearing_and_dispersion_at_the_last_cut_off(read):
    cycles = """Calculating total energy with cut-off of 290.000 eV.
*Warning* max. SCF cycles performed but system has not reached the groundstate.
Final energy, E             =  -2120.000000000     eV
Calculating total energy with cut-off of 300.000 eV.
Final energy, E             =  -2125.000000000     eV
Final free energy (E-TS)    =  -2125.200000000     eV
NB est. 0K energy (E-0.5TS)      =  -2125.100000000     eV
"""
    dispersion = """Dispersion corrected final energy*, Ecor.          =  -2126.000000000     eV
Dispersion corrected final free energy* (Ecor.-TS) =  -2126.200000000     eV
NB dispersion corrected est. 0K energy*            =  -2126.100000000     eV
"""
    for lines, energy in ((cycles, -2125.2), (cycles + dispersion, -2126.2)):
        (frame,) = read(changed(CASTEP, CASTEP_ENERGY, " net charge of system   : -1.000\n" + lines))
        assert (frame.values["energy"], frame.values["total_charge"], frame.unconverged) == (energy, -1, False)


def test_castep_constrained_forces_are_left_out_unless_the_true_ones_are_printed(read):
    table = CASTEP[CASTEP.index(CASTEP_ENERGY) + len(CASTEP_ENERGY) : CASTEP.index("Finalisation")]
    constrained = changed(table, "-0.16495", "0.00000(cons'd)")
    free = changed(table, " Forces ", " Unconstrained Forces ")
    assert left_out(*read(changed(CASTEP, table, constrained))) == {"forces"}
    for tables in (constrained + free, free + constrained):
        (frame,) = read(changed(CASTEP, table, tables))
        assert frame.arrays["forces"][0, 0] == -0.16495 and not left_out(frame)


def test_castep_cycles_without_a_geometry_are_not_given_the_one_before(read):
    displaced = "Final energy =   -2125.000000000     eV\nFinalisation"
    (frame,) = read(changed(CASTEP, "Finalisation", displaced))
    assert frame.values["energy"] == -2125.31 and "not read" in frame.findings[0].text


def test_castep_final_forces_go_with_the_final_structure(read):
    atoms = CASTEP[CASTEP.index("            xxxx") : CASTEP.index(CASTEP_ENERGY)]
    (frame,) = read(changed(CASTEP, CASTEP_ENERGY, CASTEP_ENERGY + atoms))
    assert "energy" in frame.values and "forces" in frame.arrays
    tried, final = read(changed(CASTEP, CASTEP_ENERGY, CASTEP_ENERGY + changed(atoms, "0.500000", "0.400000")))
    assert "forces" not in tried.arrays and "energy" not in final.values
    assert final.positions[1, 0] == pytest.approx(0.4 * 4.2)


def test_real_castep_md_equals_ase(read):
    path = real_output("castep/md.castep")
    with pytest.warns(UserWarning):
        images = ase.io.read(path, ":")
    frames = read(path.read_text())
    # ASE gives only the first step a finite-basis correction.
    for frame, atoms in zip(frames[1:], images[1:], strict=True):
        assert_same_labels(frame, atoms)
        np.testing.assert_allclose(frame.positions, atoms.positions, atol=1e-9)
    np.testing.assert_allclose(frames[-1].values["stress"], images[-1].get_stress(), atol=1e-9)


def test_aims_takes_the_free_energy_the_charge_the_spin_and_the_nuclei(read):
    settings = """  fixed_spin_moment 1
  Charged system requested: Charge =  -0.100000E+01.
  Reading configuration options for species Host                .
  | Found nuclear charge :  12.0000
  Input geometry:"""
    text = changed(changed(AIMS, "  Input geometry:", settings), "Species Mg", "Species Host")
    frame = read(changed(text, "free energy        :            -7.48011", "free energy : -7.48050"))[0]
    assert frame.values == {"energy": -7480.5, "total_charge": -1, "spin_multiplicity": 2}
    assert frame.numbers.tolist() == [12, 8]


@pytest.mark.parametrize("instead", ["", "* WARNING! SELF-CONSISTENCY CYCLE DID NOT CONVERGE"])
def test_aims_unconverged_step(read, instead):
    frames = read(changed(AIMS, "Self-consistency cycle converged.", instead))
    assert [frame.unconverged for frame in frames] == [True, False, False]


def test_real_aims_relaxation_has_the_stress_of_its_energies_and_no_forces_on_fixed_atoms(read):
    frames = read(real_aims_output("relax.out"))
    assert len(frames) == 8 and not any(frame.unconverged for frame in frames)
    assert all(left_out(frame) == {"forces"} for frame in frames)
    first, second = frames[:2]
    swelling = abs(np.linalg.det(second.cell)) - abs(np.linalg.det(first.cell))
    tension = (first.values["stress"][:3].mean() + second.values["stress"][:3].mean()) / 2
    assert second.values["energy"] - first.values["energy"] == pytest.approx(tension * swelling, rel=0.02)


@pytest.mark.parametrize("name", ["md.out", "socket.out"])
def test_real_aims_steps_have_the_positions_of_their_forces(read, name):
    first, second, *_ = read(real_aims_output(name))
    work = np.vdot(first.arrays["forces"] + second.arrays["forces"], second.positions - first.positions) / 2
    assert first.values["energy"] - second.values["energy"] == pytest.approx(work, rel=0.05)


def orca_jobs(*jobs):
    return changed(ORCA, ORCA_JOB, "".join(jobs))


def before_orca_energy(lines):
    return changed(ORCA_JOB, "FINAL SINGLE", f"{lines}\nFINAL SINGLE")


def test_orca_steps_have_their_own_positions_state_and_convergence(read):
    cation = changed(changed(ORCA_JOB, "....    0", "....    1"), "....    2", "....    3")
    failed = changed(ORCA_JOB, "234567890", "234567890 (Wavefunction not fully converged!)")
    aborted = ORCA_JOB[: ORCA_JOB.index("FINAL")] + "     *   SCF NOT CONVERGED AFTER 125 CYCLES   *\n"
    frames = read(orca_jobs(changed(cation, "0.950000", "0.990000"), failed, ORCA_JOB, aborted))
    assert [frame.unconverged for frame in frames] == [False, True, False, True]
    assert [frame.positions[1, 0] for frame in frames] == [0.99, 0.95, 0.95, 0.95]
    assert (frames[0].values["total_charge"], frames[0].values["spin_multiplicity"]) == (1, 3)
    assert not frames[0].pbc.any()


def test_orca_excited_states_and_other_levels_are_left_out(read):
    pbe = " Exchange Functional    Exchange        .... PBE\n Basis Dimension        Dim             ....   19"
    jobs = [
        before_orca_energy(pbe),
        ORCA_JOB,
        before_orca_energy("    DE(CIS) =      0.150000000 Eh (Root  1)"),
        before_orca_energy("Dispersion correction           -0.000300000"),
        before_orca_energy(changed(pbe, "PBE", "B88")),
        before_orca_energy(changed(pbe, "19", "37")),
        before_orca_energy(pbe),
    ]
    assert [bool(left_out(frame)) for frame in read(orca_jobs(*jobs))] == [False, False, True, True, True, True, False]


def test_orca_mp2_gradient(read):
    job = before_orca_energy("The final MP2 gradient\n  0:   0.01000000  0.0  0.0\n  1:  -0.01000000  0.0  0.0\n")
    (frame,) = read(orca_jobs(job[: job.index("------------------\nCARTESIAN GRADIENT")]))
    assert frame.arrays["forces"][0, 0] == pytest.approx(-0.01 * Hartree / Bohr)


def test_orca_equals_cclib(read, tmp_path):
    harness.require("cclib")
    from cclib.parser import ORCA as Parser

    text = changed(ORCA, "|  1> ! engrad UKS PBE def2-SVP\n", "")
    (frame,) = read(text[: text.index("The origin")] + ORCA_END)
    parsed = Parser(str(tmp_path / "output")).parse()
    np.testing.assert_allclose(frame.positions, parsed.atomcoords[0])
    np.testing.assert_allclose(frame.arrays["forces"], -parsed.grads[0] * Hartree / Bohr)
    assert (frame.values["total_charge"], frame.values["spin_multiplicity"]) == (parsed.charge, parsed.mult)


def test_abinit_steps_and_data_sets(read):
    frames = read(ABINIT)
    np.testing.assert_allclose(energies(frames), np.array([-3.5, -3.6, -3.7, -17]) * Hartree)
    assert [frame.unconverged for frame in frames] == [False, True, False, False]
    assert [frame.values["total_charge"] for frame in frames] == [0, 0, 0, 1]
    np.testing.assert_allclose([frame.cell[0, 0] for frame in frames], np.array([8, 8.1, 8.2, 8]) * Bohr)
    np.testing.assert_allclose(frames[2].positions[1], [3.7 * Bohr, 0, 0])
    np.testing.assert_allclose(frames[0].arrays["forces"][0], [0.01 * Hartree / Bohr, 0, 0], atol=1e-12)
    np.testing.assert_allclose(frames[3].cell, np.array([[8, 0, 0.8], [0, 9, 0], [0, 0, 10]]) * Bohr)


def test_abinit_single_point_equals_ase_but_for_the_cell(read, tmp_path):
    (frame,) = read(ABINIT_ECHO + ABINIT_SUMMARY + ABINIT_END)
    atoms = ase.io.read(tmp_path / "output", format="abinit-out")
    assert frame.values["energy"] == pytest.approx(atoms.get_potential_energy(), abs=1e-4)
    np.testing.assert_allclose(frame.arrays["forces"], atoms.get_forces())
    np.testing.assert_allclose(frame.values["stress"], atoms.get_stress())
    assert frame.numbers.tolist() == atoms.numbers.tolist() == [12, 8]


def test_abinit_gives_nothing_that_it_did_not_compute(read):
    frames = read(changed(ABINIT, "            natom", "   iscf2  -2\n   optstress1  0\n            natom"))
    assert len(frames) == 3 and not any("stress" in frame.values for frame in frames)
