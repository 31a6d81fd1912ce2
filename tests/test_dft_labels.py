"""Labels in the DFT codes' output that do not belong together, or not to the atoms alone, in synthetic samples."""

import numpy as np
import pytest
from ase.units import Bohr, Hartree

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats, repeats
from hvdtrain.data.reading.labels import Labeller
from hvdtrain.data.store.cache import DataCache
from hvdtrain.runtime.errors import FrameError
from hvdtrain.runtime.ranks import SingleProcess
from tests import dft_samples as make
from tests.data_tools import data_config, load, stored
from tests.harness import assert_close

OLD_RULES = ReadingConfig.model_construct(old_rules=True)
ALL = ["energy", "forces", "stress"]
OUTCAR = make.OUTCAR + make.outcar_step(1)
ESPRESSO = make.ESPRESSO + make.espresso_step(1)
CP2K = make.cp2k_header() + make.cp2k_step(1)


@pytest.fixture
def read(tmp_path):
    """The frames of a text as a run takes them, with other files beside it."""

    def frames(text, settings=None, name="output", beside=None):
        for file, content in ({name: text} | (beside or {})).items():
            (tmp_path / file).write_text(content)
        settings = settings or ReadingConfig()
        return list(map(Labeller(settings).interpret, formats.read(tmp_path / name, settings)))

    return frames


@pytest.fixture
def vasprun(real_data):
    return (real_data.parent / "outputs/vasp/vasprun.h2o.md.conv.xml").read_text("latin-1")


def labels(frames):
    return [sorted(frame.labels) for frame in frames]


def outcar_with(setting):
    return f"{make.OUTCAR}   {setting}\n{make.outcar_step(1)}"


def espresso_with(lines):
    return ESPRESSO.replace("\n     Forces acting", f"     {lines}\n\n     Forces acting")


def cp2k_with(line, kind="ENERGY_FORCE"):
    return f"{make.cp2k_header(kind)} {line}\n{make.cp2k_step(1)}"


def gaussian_chain(*routes):
    jobs = [make.gaussian_job(route, make.gaussian_step(n)) for n, route in enumerate(routes, 1)]
    return "".join(job + make.GAUSSIAN_END for job in jobs)


@pytest.mark.parametrize(("key", "energy"), [(None, -1.5), ("free_energy", -1.5), ("energy_sigma_0", -1)])
def test_vasps_energy_is_the_free_energy_unless_the_other_is_named(tmp_path, key, energy):
    (tmp_path / "OUTCAR").write_text(OUTCAR)
    (frame,) = stored(load(tmp_path / "OUTCAR", keys={"energy": key}).train)
    assert frame["energy"] == energy


def test_ml_ab_has_no_energy_at_zero_smearing(read):
    assert labels(read(make.ml_ab([1]), ReadingConfig(keys={"energy": "energy_sigma_0"}))) == [["forces", "stress"]]


def test_an_old_run_keeps_the_energy_at_zero_smearing(read, real_data):
    assert read(OUTCAR, OLD_RULES)[0].labels["energy"] == -1
    path = real_data / "formats/vasprun_selective_1.xml"
    old, new = (next(formats.read(path, settings)).values for settings in (OLD_RULES, ReadingConfig()))
    assert old["energy"] == new["energy_sigma_0"] != new["energy"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (outcar_with("EFIELD =     0.1000    external field"), "EFIELD"),
        (outcar_with("EFIELD_PEAD = 0 0 1E-2"), "EFIELD_PEAD"),
        (outcar_with("EFOR = 2*0.0 1.0 2*0.0 -1.0"), "EFOR"),
        (espresso_with("Energy of the external Forces =  -0.40000000"), "ATOMIC_FORCES"),
        (espresso_with("E field amplitude [Ha a.u.]:  1.0000E-03"), "electric field"),
        (espresso_with("electric field correction =  0.01000000 Ry"), "electric field"),
        (espresso_with("Using Berry phase electric field"), "electric field"),
        (espresso_with("gate field correction     =  0.01000000 Ry"), "gate"),
        (espresso_with("total charge of GC-SCF    =  0.10000000 e"), "electrode"),
        (cp2k_with("Electric field interaction energy:  -0.01"), "electric field"),
        (cp2k_with("QM/MM Electrostatic energy:  -0.01"), "QM/MM"),
        (gaussian_chain("#hf force Field=X+10"), "electric field"),
        (gaussian_chain("#hf force Charge"), "point charges"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_run_under_an_outside_influence_is_refused(read, text, cause):
    with pytest.raises(FrameError, match=f"computed with .*{cause}"):
        read(text)
    assert "forces" in read(text, OLD_RULES)[0].labels


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (outcar_with("EFIELD = 0.0 ! was 0.1"), ALL),
        (outcar_with("LCALCEPS = T\n EFIELD_PEAD= 0.0100 0.0100 0.0100"), ALL),
        (outcar_with("ICHARG =      2    charge: 1-file 2-atom 10-const"), ALL),
        (outcar_with("ICHARG =     11    charge: 1-file 2-atom 10-const"), []),
        (outcar_with("ICORELEVEL = 1"), ALL),
        (outcar_with("ICORELEVEL = 2"), []),
        (outcar_with("I_CONSTRAINED_M = 1"), []),
        (outcar_with("SCALEE = 0.5000    scale energy and forces"), []),
        (outcar_with("VCA    =   1.00  0.50"), []),
        (outcar_with("ISIF   =      1    stress and relaxation"), ["energy", "forces"]),
        (espresso_with("Computed dipole along edir(3) :\n electric field correction = 0.01000000 Ry"), ALL),
        (espresso_with("constraint energy (Ryd) =  0.00100000"), []),
        (cp2k_with("DOF| Number of intramolecular restraints     0"), ALL),
        (cp2k_with("DOF| Number of intramolecular constraints    3"), ALL),  # which act on positions and velocities
        (cp2k_with("DOF| Number of intermolecular restraints     2"), []),
        (cp2k_with("      Number of Intramolecular restraints:    10"), []),
        (cp2k_with("METADYN| Meta Dynamics Protocol"), []),
        (cp2k_with("CDFT SCF iter =     1 RMS gradient =   0.1E-05"), []),
        (CP2K.replace("1.0000   1.0079", "0.0000   1.0079"), []),  # a ghost
        (CP2K.replace("-1.00000000E-02", " 0.00000000E+00"), ["energy", "stress"]),  # a fixed atom
    ],
    ids=lambda value: str(len(value)),
)
def test_only_the_labels_of_the_plain_ground_state_are_kept(read, text, kept):
    assert labels(read(text)) == [kept]
    assert labels(read(text, OLD_RULES)) == [ALL]


def test_the_settings_in_vasprun(read, vasprun):
    assert labels(read(vasprun.replace('"ICHARG">     2', '"ICHARG">    11'))) == [[]] * 3
    for text in (
        vasprun.replace('"EFIELD">      0.0', '"EFIELD">      0.1'),
        vasprun.replace("<incar>", '<incar><v name="EFOR"> 0.0 0.0 1.0 </v>'),
    ):
        with pytest.raises(FrameError, match="external"):
            read(text)


def test_espresso_md_shows_external_forces_only_in_their_sum(read):
    def run(pulls):
        steps = [make.espresso_step(n).replace(f"-0.0{n}000000", f"{pull - n / 100:.8f}") for n, pull in pulls.items()]
        return make.ESPRESSO + ("     Entering Dynamics:    iteration = 1\n" + make.espresso_move()).join(steps)

    assert labels(read(run({1: 0, 2: 0}))) == [ALL] * 2
    with pytest.raises(FrameError, match="external forces"):
        read(run({1: 0.005, 2: 0.005}))


def test_espresso_does_not_print_the_positions_that_a_restart_begins_with(read):
    restart = "     Atomic positions from file used, from input discarded\n"
    steps = make.espresso_step(1) + make.espresso_move() + make.espresso_step(2)
    assert labels(read(make.ESPRESSO + restart + steps)) == [[], ALL]
    read_before_the_summary = make.ESPRESSO.replace("     number of atoms", restart + "     number of atoms")
    assert labels(read(read_before_the_summary + steps)) == [ALL, ALL]


@pytest.mark.parametrize(("electrons", "charge"), [("14.00", 0), ("12.50 (up:   7.00, down:   5.50)", 1.5)])
def test_espressos_charge(tmp_path, electrons, charge):
    (tmp_path / "out").write_text(make.espresso_header(electrons=electrons) + make.espresso_step(1))
    (frame,) = formats.read(tmp_path / "out", ReadingConfig())
    assert frame.values["total_charge"] == charge


@pytest.mark.parametrize(
    ("name", "mass", "potential", "number"),
    [
        ("HO", 1.008, "H", 1),
        ("CA", 12.011, "C", 6),
        ("NH", 14.007, "N", 7),
        ("CA", 40.078, "Ca", 20),
        ("Os", 15.999, "O", 8),  # an oxygen of the surface
        ("D", 2.014, "H", 1),
        ("HO", 1.0, "H", 1),
        ("Si", 12.011, "Si", 14),  # the mass is left over from another input
        ("CA", 12.011, "", 6),
    ],
)
def test_espressos_species_are_what_pseudopotential_and_mass_say(read, name, mass, potential, number):
    steps = make.espresso_step(1) + make.espresso_move().replace("Fe1", name) + make.espresso_step(2)
    frames = read(make.espresso_header(name, mass, potential) + steps)
    assert [frame.numbers.tolist() for frame in frames] == [[number, 8]] * 2


def test_species_that_are_in_doubt_are_refused(read):
    conflicting = make.espresso_header("CA", 40.078, "C") + make.espresso_step(1)
    with pytest.raises(FrameError, match="pseudopotential of C, but the mass of Ca"):
        read(conflicting)
    assert read(conflicting, OLD_RULES)[0].numbers[0] == 20
    with pytest.raises(FrameError, match="could be Ho or H"):
        read(ESPRESSO.replace("Fe1", "HO"))


def test_cp2ks_kinds_are_known_only_from_the_output(read):
    positions = make.cp2k_xyz([2]).replace("  H ", "  HO ")
    files = {"name": "md-pos-1.xyz", "beside": {"md-1.cell": make.cp2k_cells([1, 2])}}
    with pytest.raises(FrameError, match=r"could be Ho or H.*output beside"):
        read(positions, **files)
    files["beside"]["log"] = make.cp2k_header("MD") + make.cp2k_step(1)  # which ends before this step
    assert read(positions, **files)[0].numbers.tolist() == [8, 1]


def test_ml_abs_types_are_told_apart_by_their_masses(read):
    text = make.ml_ab([1]).replace(" H 1", " HO 1")
    with pytest.raises(FrameError, match="could be Ho or H"):
        read(text)
    stars, rule = "*" * 50, "-" * 50
    header = f"  The atom types in the data file\n{rule}\n Mg\n HO\n{stars}\n  Atomic mass\n{rule}\n 24.305 1.008\n"
    (frame,) = read(text.replace("     Configuration num.", f"{header}{stars}\n     Configuration num."))
    assert frame.numbers.tolist() == [12, 1]


@pytest.mark.parametrize(
    ("names", "numbers"),
    [
        ("Mg H Mg H", [12, 1]),
        ("Mg H", [12, 1]),
        ("Mg H O Mg H", [12, 1]),  # the POTCAR has more species than the POSCAR
        ("Mg Mg Mg Mg", [12, 12]),
        ("Mg Mg", None),  # one species, listed twice as always
        ("Mg", None),
    ],
)
def test_outcar_names_are_never_taken_from_their_repetition(read, names, numbers):
    banner, *lines = OUTCAR.splitlines(keepends=True)
    text = banner + "".join(f" POTCAR:    PAW_PBE {name} 06Sep2000\n" for name in names.split()) + "".join(lines[4:])
    if numbers:
        assert read(text)[0].numbers.tolist() == numbers
    else:
        with pytest.raises(FrameError, match=r"POTCAR.*vasprun\.xml"):
            read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (OUTCAR.replace("      1.10000", " 2.00000 0.0 0.0 0.0 0.0 0.0\n      1.10000"), "counts 2 atoms"),
        (ESPRESSO.replace("cell      =            2", "cell      =            1"), "counts 1 atoms"),
        (make.ml_ab([1]).replace(" -1.0E-002 0.0 0.0\n", ""), "2 atoms, but has 1 rows under `Forces`"),
        (make.ml_ab([1]).replace(" H 1", " H 1\n O 2"), "2 atom types, but has 3 rows"),
        (make.ml_ab([1]).replace(" H 1", " H 2"), "2 atoms, but has atom types that add up to 3"),
    ],
    ids=lambda value: value[-20:],
)
def test_counts_that_disagree_with_the_rows_are_refused(read, text, cause):
    with pytest.raises(FrameError, match=cause):
        read(text)


def test_old_versions_of_vasp_print_the_energy_first(read):
    def step(n):
        before, title, energies = make.outcar_step(n).partition("  FREE ENERGIE")
        return before.replace("  FORCE on cell", f"{title}{energies}  FORCE on cell")

    for version, steps in (("4.6.35", step(1) + step(2)), ("5.2.12", make.outcar_step(1) + make.outcar_step(2))):
        text = make.OUTCAR.replace("5.4.4", version) + steps
        pairs = [(frame.labels["energy"], frame.labels["forces"][0, 0]) for frame in read(text)]
        assert pairs == [(-1.5, 0.01), (-2.5, 0.02)]
    with pytest.raises(FrameError, match="cut short"):
        read(make.OUTCAR.replace("5.4.4", "4.6.35") + step(1) + step(2).partition("  FORCE on cell")[0])


def test_a_folder_with_an_outcar_and_the_ml_ab_of_earlier_runs_gives_each_step_once(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "OUTCAR").write_text(make.OUTCAR + make.outcar_step(3) + make.outcar_step(4))
    (folder / "ML_AB").write_text(make.ml_ab([1, 2]))
    (folder / "ML_ABN").write_text(make.ml_ab([1, 2, 3]))

    def distances(train):
        return sorted(frame["positions"][1, 0] for frame in stored(load(train).train))

    assert distances(folder) == [1.1, 1.2, 1.3, 1.4]
    assert distances(folder / "ML_ABN") == [1.1, 1.2, 1.3]
    data = data_config(folder).data.model_copy(update={"old_rules": True})
    assert DataCache(data, 3.5, SingleProcess()).open([str(folder)]).paths == [folder / "OUTCAR"]


def test_repeats_between_a_vasp_runs_files_are_found_frame_by_frame(tmp_path):
    wrapped = make.ml_ab([1, 2, 3]).replace(" 1.3 0.0 0.0", " 5.3 0.0 -4.0")
    other_forces = make.ml_ab([4]).replace("4.0E-002", "7.0E-002")
    files = {
        "OUTCAR": make.OUTCAR + make.outcar_step(3) + make.outcar_step(4),
        "ML_ABN": wrapped + other_forces,
        "ML_AB": make.ml_ab([1, 5]),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def repeated(name, listed):
        path = tmp_path / name
        others = repeats.overlapping(path, dict.fromkeys((tmp_path / other).resolve() for other in listed))
        return [bool(frame.findings) for frame in repeats.marked(path, formats.read(path, ReadingConfig()), others)]

    assert repeated("OUTCAR", files) == [False, False]
    assert repeated("ML_ABN", files) == [False, False, True, False]
    assert repeated("ML_AB", files) == [True, False]
    assert repeated("ML_ABN", ["ML_ABN"]) == [False] * 4


@pytest.mark.parametrize(
    ("forces", "kept"),
    [
        ([[0.01, 0.02, 0.03], [0, 0, 0], [-0.01, -0.02, -0.03]], False),
        ([[0.01, 0.02, 0.03], [-0.02, -0.01, 0], [0.01, -0.01, 0.02]], False),  # fixed along z
        ([[0.01, 0.02, 0], [-0.02, -0.01, 0], [0.0101, -0.0102, 0]], True),  # flat
        ([[0, 0, 0]] * 3, True),  # a perfect crystal
    ],
)
def test_cp2ks_fixed_atoms_lose_the_forces_and_symmetry_does_not(read, forces, kept):
    def xyz(rows):
        return "3\n i = 1, time = 1.000, E = -1.0000000000\n" + "".join(f"O {x:f} {y:f} {z:f}\n" for x, y, z in rows)

    beside = {"md-frc-1.xyz": xyz(forces), "md-1.cell": make.cp2k_cells([1])}
    (frame,) = read(xyz(np.eye(3)), name="md-pos-1.xyz", beside=beside)
    wanted = {"forces": np.array(forces) * Hartree / Bohr} if kept else {}
    assert_close(frame.labels, {"energy": -Hartree} | wanted)


def test_cp2ks_restraints_hold_for_steps_that_the_output_lacks(read):
    beside = {"log": cp2k_with("DOF| Number of intermolecular restraints  1", "MD")}
    assert labels(read(make.cp2k_xyz([1, 2]), name="md-pos-1.xyz", beside=beside)) == [[], []]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("#b3lyp force", "#b3lyp force EmpiricalDispersion=GD3BJ", False),
        ("#b3lyp force scrf", "#b3lyp force", False),
        ("#b3lyp force scrf=(solvent=water)", "#b3lyp force scrf(smd, solvent=water)", False),
        ("#b3lyp force scrf", "#b3lyp force SCRF=(PCM,Solvent=Water)", True),
        ("#b3lyp opt freq scrf=smd emp=gd3", "#N Geom=AllCheck Guess=TCheck SCRF=Check GenChk Freq", True),
        ("#b3lyp opt freq", "#N Geom=AllCheck Guess=TCheck SCRF=Check GenChk Freq", True),
    ],
)
def test_dispersion_and_solvent_are_part_of_gaussians_level(read, first, second, same):
    assert [frame.lost_labels for frame in read(gaussian_chain(first, second))] == [False, not same]


def test_gaussian_jobs_off_the_first_surface_are_left_out(tmp_path):
    def job(route, n, before=" Standard basis: 6-31G (6D, 7F)\n", after=""):
        return make.gaussian_job(route, make.gaussian_step(n, before, after)) + make.GAUSSIAN_END

    jobs = [
        make.gaussian_job("#hf force", make.gaussian_geometry(9), " Convergence failure\n Error termination\n"),
        job("#hf force", 1),
        job("#hf chkbasis force", 2, before=""),
        job("#hf force", 3, before=" Standard basis: STO-3G (5D, 7F)\n"),
        job("#td hf force", 4, after=" Total Energy, E(TD-HF/TD-DFT) =  -3.50000000\n"),
        job("#hf force", 5).replace("RHF", "RB3LYP"),
    ]
    (tmp_path / "chain.log").write_text("".join(jobs))
    frames = stored(load(tmp_path / "chain.log").train)
    assert_close([frame["energy"] / Hartree for frame in frames], [-1, -2])
    found = [
        finding.text for frame in formats.read(tmp_path / "chain.log", ReadingConfig()) for finding in frame.findings
    ]
    assert ["excited state" in text for text in found] == [False, True, False]
