"""The DFT codes' own files: each known trap with its right value, and real files against ASE."""

import io
import lzma
import random
import re

import ase.io
import numpy as np
import pytest
from ase.units import Bohr, GPa, Hartree

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import formats
from hvdtrain.data.reading.folders import search_folder
from hvdtrain.data.reading.sources import find_sources
from hvdtrain.runtime.errors import FrameError
from tests import dft_samples as make
from tests.data_tools import expected, load, stored
from tests.harness import assert_close

STRESS = -np.array([1, 2, 3, 0.5, 0.6, 0.4]) * GPa  # of the VASP and CP2K samples
WHOLE = {
    "outcar": make.OUTCAR + make.outcar_step(1) + make.outcar_step(2),
    "ml_ab": make.ml_ab([1, 2]),
    "espresso": make.ESPRESSO + make.espresso_step(1) + make.espresso_move() + make.espresso_step(2),
    "gaussian": make.gaussian_job("#p opt", make.gaussian_step(1), make.gaussian_step(2)),
    "cp2k": make.cp2k_header() + make.cp2k_step(1) + make.cp2k_header() + make.cp2k_step(2),
}


@pytest.fixture
def outputs(real_data):
    return real_data.parent / "outputs"


@pytest.fixture
def vasprun(outputs):
    return (outputs / "vasp/vasprun.h2o.md.conv.xml").read_text("latin-1")


@pytest.fixture
def read(tmp_path):
    """The frames of a text, with other files beside it."""

    def frames(text, name="any name", beside=None):
        for file, content in ({name: text} | (beside or {})).items():
            (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(formats.read(tmp_path / name, ReadingConfig()))

    return frames


def energies(frames, unit=1.0):
    return [round(frame.values["energy"] / unit, 5) for frame in frames]


def assert_like_ase(frames, images):
    assert len(frames) == len(images)
    for frame, atoms in zip(frames, images, strict=True):
        own = {"numbers": frame.numbers, "positions": frame.positions, "cell": frame.cell, "pbc": frame.pbc * 1}
        labels = {key: value for key, value in (frame.values | frame.arrays).items() if key in atoms.calc.results}
        wanted = expected(atoms)
        if "free_energy" in atoms.calc.results:
            wanted["energy"] = wanted["free_energy"] = atoms.calc.results["free_energy"]
        assert_close(own | labels, wanted, 1e-10)
        if "energy_sigma_0" in frame.values:
            assert_close(frame.values["energy_sigma_0"], atoms.calc.results["energy"], 1e-10)


@pytest.mark.parametrize(
    ("name", "kind", "unconverged"),
    [
        ("outputs/vasp/6362_OUTCAR", "vasp-out", []),  # killed during an SCF loop
        ("outputs/vasp/vasprun.h2o.md.conv.xml", "vasp-xml", []),  # converges in the last iteration allowed
        ("data/formats/OUTCAR.sevennet_1", "vasp-out", []),
        ("data/formats/vasprun_selective_1.xml", "vasp-xml", [1, 2]),
        ("outputs/gaussian/methane.gaussianlog", "gaussian-out", []),
        ("outputs/gaussian/noncoveraged.gaussianlog", "gaussian-out", [0]),
        ("outputs/gaussian/aimd_gaussian_CH4_output", "gaussian-out", []),
    ],
)
def test_real_files_against_ase(real_data, read, name, kind, unconverged):
    frames = read((real_data.parent / name).read_bytes())
    images = ase.io.read(real_data.parent / name, ":", kind)
    assert_like_ase(frames, [atoms for atoms in images if "energy" in atoms.calc.results])
    assert [place for place, frame in enumerate(frames) if frame.unconverged] == unconverged


@pytest.mark.parametrize("kind", WHOLE)
def test_windows_and_compression_change_nothing(read, kind):
    text = WHOLE[kind]
    plain = [(frame.values, frame.arrays) for frame in read(text)]
    assert len(plain) == 2
    windows = text.replace("\n", "\r\n")
    for content in (windows.encode("utf-8-sig"), windows.encode("utf-16"), lzma.compress(text.encode())):
        assert_close([frame.values | frame.arrays for frame in read(content)], [one | other for one, other in plain])


def assert_cure_works(read, text, frames, **files):
    with pytest.raises(FrameError, match="cut short") as error:
        read(text, **files)
    keep = int(re.search(r"head -n (\d+)", str(error.value))[1])
    cured = read("".join(text.splitlines(keepends=True)[:keep]), **files)
    assert ["forces" in frame.arrays for frame in cured] == [True] * frames


@pytest.mark.parametrize(
    ("kind", "last_words"),
    [
        ("outcar", "-0.02"),
        ("outcar", "FREE ENERGIE"),
        ("outcar", "=  -2.0"),
        ("ml_ab", "5.00 6.0"),
        ("espresso", "-2.00000000 Ry\n"),
        ("espresso", "-0.02"),
        ("gaussian", "9 cycles\n"),
        ("gaussian", "-0.02"),
        ("cp2k", "-2.000000000000000\n"),
        ("cp2k", "-2.0000000"),
    ],
)
def test_a_cut_frame_is_refused_with_a_cure_that_works(read, kind, last_words):
    assert_cure_works(read, WHOLE[kind][: WHOLE[kind].rindex(last_words) + len(last_words)], 1)


@pytest.mark.parametrize("kind", [*WHOLE, "vasprun", "trajectory"])
def test_damage_never_ends_in_a_traceback(read, request, kind):
    text, files = WHOLE.get(kind), {}
    if kind == "vasprun":
        text = re.sub(r" *<r>.*\n", "", request.getfixturevalue("vasprun"))
    elif kind == "trajectory":
        text, files = make.cp2k_xyz([1, 2]), {"name": "md-pos-1.xyz", "beside": {"md-1.cell": make.cp2k_cells([1, 2])}}
    generator, refused = random.Random(0), 0
    for _ in range(40 if kind == "vasprun" else 200):
        place = generator.randrange(len(text) // 10, len(text))
        rest = generator.choice(["", "*", "\n", "x", "NaN"]) + text[place + generator.choice([1, 9, 200, len(text)]) :]
        try:
            read(text[:place] + rest, **files)
        except FrameError:
            refused += 1
    assert refused > 10


def test_outcar_labels_without_pv_or_predictions_or_steps_that_lack_positions(read):
    steps = [make.outcar_ml_step(), make.outcar_step(1), make.outcar_step(2, table=False), make.outcar_step(3)]
    steps[3] = steps[3].replace(" POSITION", make.outcar_ml_step() + " POSITION")
    frames = read(make.OUTCAR + "".join(steps), "OUTCAR", {"CONTCAR": "damaged\n"})
    assert [frame.numbers.tolist() for frame in frames] == [[12, 1]] * 2
    labels = {"energy": -3.5, "free_energy": -3.5, "energy_sigma_0": -3, "stress": STRESS, "total_charge": 1}
    assert_close(frames[1].values, labels)
    assert (frames[1].positions[1, 0], frames[1].arrays["forces"][0, 0]) == (1.3, 0.03)
    with pytest.raises(FrameError, match="no finished DFT step"):
        read(make.OUTCAR + make.outcar_ml_step())


def test_outcar_convergence(read):
    steps = [
        make.outcar_step(1, 3),
        make.outcar_step(2, 3, "-0.1000000E-02"),
        make.outcar_step(3, 3, " NaN"),
        make.outcar_step(4, verdict="EDIFF was not reached (unconverged)"),
        make.outcar_step(5, verdict="because hard stop was set"),
        make.outcar_step(6),
    ]
    assert [frame.unconverged for frame in read(make.OUTCAR + "".join(steps))] == [False, *[True] * 4, False]


def test_outcar_numbers_that_touch_or_overflow(read):
    touching = make.outcar_step(1).replace(
        "    10.00000    20.00000    30.00000", "100000.00000200000.00000-30000.00000"
    )
    first, second = read(make.OUTCAR + touching + make.outcar_step(2).replace("    20.00000", "*" * 12))
    assert_close(first.values["stress"], STRESS * [1e4, 1e4, -1e3, 1, 1, 1])
    assert "stress" not in second.values and "forces" in second.arrays and "asterisks" in second.findings[0].text


def test_joined_outcars_each_have_their_own_atoms(read):
    frames = read(WHOLE["outcar"] + WHOLE["outcar"].replace("Mg_pv", "Ca_sv"))
    assert [frame.numbers[0] for frame in frames] == [12, 12, 20, 20]


def test_sixteen_species_of_which_ten_are_counted(outputs, read):
    text = (outputs / "vasp/OUTCAR.longit").read_text()
    (frame,) = read(text)
    # The last six are confirmed by the file's potentials at the cores, which differ from element to element.
    assert (
        ase.Atoms(frame.numbers).symbols.get_chemical_formula("reduce") == "Cr3Mn5Fe3CoNi4Cu4Zn2Y5Zr4Nb5Mo2RhPdW3Ir3Pt2"
    )
    with pytest.raises(FrameError, match=r"16 species.*vasprun\.xml"):
        read(text.replace("atomic energy", "something else"))


def test_vasprun_under_pressure_with_predictions_and_an_unescaped_title(read, vasprun):
    plain = energies(read(vasprun))
    start, end = vasprun.index("  <structure>"), vasprun.index("</calculation>")
    text = vasprun.replace("</calculation>", "</calculation>" + vasprun[start:end], 1)
    text = text.replace('"PSTRESS">      0.0', '"PSTRESS">     10.0').replace('"PREC">a', '"PREC">a & b')
    assert energies(read(text)) == pytest.approx(np.array(plain) - 1000 * GPa, abs=2e-5)


def test_vasprun_that_is_cut_short_or_defines_entities(read, vasprun):
    assert_cure_works(read, vasprun[: vasprun.rindex('name="forces"') + 90], 2)
    assert len(read(vasprun[: vasprun.rindex("<eigenvalues>") + 90])) == 3
    with pytest.raises(FrameError, match="line 2 is not what VASP writes"):
        read(vasprun.replace("<modeling>", '<!DOCTYPE modeling [<!ENTITY a "b">]><modeling>'))


def test_ml_ab(read):
    frame = read(WHOLE["ml_ab"])[1]
    assert_close(frame.values, {"energy": -2, "free_energy": -2, "stress": STRESS})
    assert (frame.numbers.tolist(), frame.positions[1, 0], frame.arrays["forces"][1, 0]) == ([12, 1], 1.2, -0.02)


def test_the_files_taken_from_a_vasp_folder(tmp_path):
    refit = make.OUTCAR + "   ML_MODE = refit\n"
    files = {
        **{"a/vasprun.xml.gz": "<modeling>", "a/OUTCAR": make.OUTCAR, "a/OUTCAR.old": make.OUTCAR},
        **{"b/OUTCAR": make.OUTCAR, "c/OUTCAR": refit},
        **{f"{folder}/{name}": WHOLE["ml_ab"] for folder in "abc" for name in ("ML_AB", "ML_ABN")},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    taken = [str(source.path.relative_to(tmp_path)) for source in find_sources([str(tmp_path)])]
    outputs = ["a/OUTCAR.old", "a/vasprun.xml.gz", "b/OUTCAR"]
    assert taken == sorted(outputs + [name for name in files if "ML_AB" in name])
    under_old_rules = [str(path.relative_to(tmp_path)) for path in search_folder(tmp_path, old_rules=True)[0]]
    assert under_old_rules == [*outputs, "c/ML_ABN"]


@pytest.mark.parametrize(
    ("positions", "cell"),
    [("alat", None), ("bohr", "bohr"), ("angstrom", "angstrom"), ("crystal", "alat=  2.00000000")],
)
def test_espresso_runs_against_ase(read, positions, cell):
    move = make.espresso_move(positions, cell)
    text = (make.ESPRESSO + make.espresso_step(1) + move + make.espresso_step(2) + move + "   JOB DONE.\n") * 2
    assert_like_ase(read(text), ase.io.read(io.StringIO(text), ":", "espresso-out"))


def test_espresso_hybrids_and_failed_cycles(read):
    hybrid = "!    total energy   =  -7.00000000 Ry\n" + make.espresso_step(1).replace("!    total", "!!   total")
    steps = [hybrid, make.espresso_step(2, "0.00300000"), "     convergence NOT achieved after 100 iterations\n"]
    frames = read(make.ESPRESSO + make.espresso_move().join(steps))
    assert [frame.unconverged for frame in frames] == [False, True, True]
    assert energies(frames[:2], Hartree / 2) == [-1, -2]


@pytest.mark.parametrize(
    ("route", "printed"),
    [
        ("#mp2/6-31g force", " E2 =    -0.5000000000D+00 EUMP2 =    -0.15000000000000D+01\n"),
        ("#b2plyp force", " E2(B2PLYP) =    -0.5000000000D+00 E(B2PLYP) =    -0.15000000000000D+01\n"),
        ("#ccsd force", " E2 = -0.1D+00 EUMP2 = -0.11D+01\n DE(Corr)= -0.5   E(CORR)=  -1.5000   Delta= 1.0D-09\n"),
        ("#td b3lyp force", " Total Energy, E(TD-HF/TD-DFT) =  -1.50000000\n"),
        ("#hf counterpoise=2 force", " SCF Done:  E(RHF) =  -0.3000\n Counterpoise corrected energy =  -1.500000\n"),
    ],
)
def test_gaussians_energy_is_that_of_the_forces(read, route, printed):
    assert energies(
        read(make.gaussian_job(route, make.gaussian_step(1, after=printed), make.GAUSSIAN_END)), Hartree
    ) == [-1.5]


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        ("#force ccsd(t)", "finite differences"),
        ("#force cas(2,2)", "CAS"),
        ("#force m\n p2", "not where"),
        ("#td opt", "not where"),
    ],
)
def test_gaussian_forces_without_their_energy_are_refused(read, route, cause):
    with pytest.raises(FrameError, match=cause):
        read(make.gaussian_job(route, make.gaussian_step(1), make.GAUSSIAN_END))


def test_gaussian_jobs_in_a_chain(read):
    not_met = " >>>>>>>>>> Convergence criterion not met.\n"
    rescued = make.gaussian_step(3, not_met + " SCF Done:  E(RHF) =  -2.900000\n")
    single_point = make.gaussian_step(4, after=" E2 = -0.5D+00 EUMP2 = -0.45D+01\n", forces=False)
    jobs = [
        make.gaussian_job(
            "#mp2/6-31g//hf/6-31g",
            make.gaussian_step(1),
            make.gaussian_step(2, not_met),
            rescued,
            make.gaussian_geometry(3),
        ),
        make.gaussian_job("#freq", make.gaussian_step(3)),
        make.gaussian_job("#mp2", single_point, state="-1 Multiplicity = 2"),
    ]
    frames = read("".join(job + make.GAUSSIAN_END for job in jobs))
    assert energies(frames, Hartree) == [-1, -2, -3, -4.5]
    assert [(frame.unconverged, bool(frame.findings)) for frame in frames] == [(0, 0), (1, 0), (0, 0), (0, 1)]
    assert (frames[3].values["total_charge"], frames[3].values["spin_multiplicity"]) == (-1, 2)
    assert frames[0].positions[1].tolist() == [1.1, 0, 0]


def test_gaussians_standard_orientation_goes_only_with_forces_in_it(read):
    step = make.gaussian_step(1, forces=False).removeprefix(make.gaussian_geometry(1))
    with pytest.raises(FrameError, match="NoSymm"):
        read(make.gaussian_job("#force", step, make.gaussian_forces(1)))
    rotated = " Forces in standard orientation:\n" + make.gaussian_forces(7)
    (frame,) = read(make.gaussian_job("#force", step, rotated, make.gaussian_forces(1)))
    assert frame.arrays["forces"][0, 0] == pytest.approx(0.07 * Hartree / Bohr)


def test_cp2k_single_points(read, tmp_path):
    (raw,) = read(make.cp2k_header() + make.cp2k_step(1))
    (frame,) = stored(load(tmp_path / "any name").train)
    assert_close(
        [frame["energy"], frame["forces"][0, 0], frame["cell"][0, 0]], [-Hartree, Hartree / Bohr / 100, 4.123456]
    )
    assert_close(frame["stress"], STRESS)
    assert (frame["pbc"].tolist(), raw.values["total_charge"]) == ([1, 1, 0], -1)
    (aborted,) = read(make.cp2k_header() + " *  \\___/     SCF run NOT converged. To continue the calculation *\n")
    assert aborted.unconverged


def test_real_cp2k_files(outputs, read):
    (old,) = read((outputs / "cp2k/unconverged_output").read_bytes())
    assert old.unconverged and old.arrays["forces"].shape == (302, 3)
    assert_close([old.values["energy"] / Hartree, old.values["stress"][1, 2] / GPa], [-7732.736668957968, -0.23720409])
    (new,) = read((outputs / "cp2k/2025_output").read_bytes())
    assert new.arrays["forces"][1, 2] == pytest.approx(-3.41478833e-2 * Hartree / Bohr)

    folder = outputs / "cp2k/md_restart"
    frames = stored(load(folder).train)
    positions, forces = (ase.io.read(folder / f"H2O_restart-{kind}-1.xyz", ":", "xyz") for kind in ("pos", "frc"))
    assert_close([frame["positions"] for frame in frames], [atoms.positions for atoms in positions])
    assert_close([frame["forces"] for frame in frames], [atoms.positions * Hartree / Bohr for atoms in forces])
    assert_close(
        [frame["energy"] / Hartree for frame in frames], np.loadtxt(folder / "H2O_restart-1.ener")[:, 4].tolist()
    )
    # The output's first stress is that of the restart's starting point, which is not in the trajectory.
    assert_close([frame["stress"][0] / GPa for frame in frames], [0.137968307880, -0.171214839194, -0.393916457497])


def test_cp2k_trajectory_with_a_restart_strides_and_a_failed_step(read, tmp_path):
    steps = [1, 2, 3, 2, 3, 4]
    output = (
        make.cp2k_header("MD", "NPT_F") + make.cp2k_step(1) + make.cp2k_step(2) + make.cp2k_step(3, "NOT converged")
    )
    beside = {
        "md-frc-1.xyz": make.cp2k_xyz([0, 2, 2, 4], forces=True),
        "md-vel-1.xyz": make.cp2k_xyz(steps),
        "md-1.cell": make.cp2k_cells(steps),
        "log": output + make.cp2k_header("MD", "NPT_F") + make.cp2k_step(2) + make.cp2k_step(4)[:-300],
    }
    frames = read(make.cp2k_xyz(steps), "md-pos-1.xyz", beside)
    assert energies(frames, Hartree) == [-1, -2, -3, -4]
    assert [frame.unconverged for frame in frames] == [False, False, True, False]
    assert [frame.cell[:2, 0].tolist() for frame in frames] == [[5, 0.5], [6, 0.5], [7, 0.5], [8, 0.5]]
    forces = [frame.arrays["forces"][0, 0] * Bohr / Hartree if frame.arrays else 0 for frame in frames]
    assert forces == pytest.approx([0, 0.02, 0, 0.04])
    for pattern in (tmp_path, tmp_path / "*"):
        assert [source.path.name for source in find_sources([str(pattern)])] == ["md-pos-1.xyz"]


def test_cp2k_positions_with_only_the_output(read):
    steps = make.cp2k_step(1) + make.cp2k_step(2)
    (first,) = read(make.cp2k_header("MD") + steps, "log")
    assert "pos-1.xyz" in first.findings[0].text
    frames = read(make.cp2k_xyz([2]), "md-pos-1.xyz")
    assert_close([frames[0].cell[0, 0], frames[0].arrays["forces"][0, 0]], [4.123456, 0.02 * Hartree / Bohr])
    with pytest.raises(FrameError, match=r"are in md-pos-1\.xyz"):
        read(make.cp2k_header("MD") + steps, "log")
    swelling = make.cp2k_header("MD", "NPT_I") + steps + " MD| Cell lengths [bohr]   9.0E+00  8.0E+00  8.0E+00\n"
    assert_close(read(make.cp2k_xyz([2]), "md-pos-1.xyz", {"log": swelling})[0].cell, np.diag([9, 8, 8]) * Bohr)
    with pytest.raises(FrameError, match="without their cell"):
        read(make.cp2k_xyz([2]), "md-pos-1.xyz", {"log": make.cp2k_header("MD", "NPT_F") + steps})


def test_cp2k_trajectories_that_are_refused(read):
    positions = make.cp2k_xyz([1, 2])
    with pytest.raises(FrameError, match="without their cell"):
        read(positions, "md-pos-1.xyz")
    with pytest.raises(FrameError, match="only its name"):
        read(positions, "md-vel-1.xyz")
    beside = {"md-1.cell": make.cp2k_cells([1, 2]), "md-frc-1.xyz": make.cp2k_xyz([1, 2], forces=True)}
    assert_cure_works(read, positions[:-4], 1, name="md-pos-1.xyz", beside=beside)
    with pytest.raises(FrameError, match=r"md-frc-1\.xyz has other steps"):
        read(positions, "md-pos-1.xyz", {"md-frc-1.xyz": make.cp2k_xyz([5], forces=True)})
