"""`hvdtrain lammps`: however an input is arranged, it runs with the model or is stopped."""

import shutil

import ase
import numpy as np
import psutil
import pytest
from ase import units
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list

import hvdtrain
from hvdtrain.cli import main
from tests import harness
from tests.lammps_tools import CONDA, PYPI_PACKAGES, one_after_another

POSITIONS = [[0.2, 0.3, 0.1], [2.4, 1.9, 0.3], [1.9, 0.7, 2.0]]
BOX = """units metal
atom_modify map yes
region box block 0 4 0 4 0 4
create_box 1 box
mass 1 63.546
""" + "".join(f"create_atoms 1 single {x} {y} {z}\n" for x, y, z in POSITIONS)
NVE = "timestep 0.005\nfix md all nve\n"
REPORT = 'print "$(step) $(pe) $(x[1]) $(y[1]) $(z[1])" file result\n'
MD = NVE + "run 4\n" + REPORT
FILES = {"box.in": BOX, "md.in": MD, "all of it.in": BOX + MD, "nothing.in": "run 0"}
LJ = "pair_coeff * * lj/cut 0.1 2.0\n"

# Each comes to the same four steps.
RUNS = {
    "plain": BOX + MD,
    "box and run in one include": "include 'all of it.in' # it's all there",
    "leading clear": "clear\n" + BOX + MD,
    "clear in a loop": "variable i loop 2\nlabel top\nclear\ninclude box.in\n" + MD + "next i\njump SELF top",
    "restart after clear": BOX + NVE + "run 2\nwrite_restart r\nclear\nread_restart r\n" + MD.replace("run 4", "run 2"),
    "jump to a file": 'jump "all of it.in"\nno such command',
    "box and run in an if": 'if "1 > 0" then "include box.in" "include md.in"',
    "replicate": BOX + "replicate 1 1 1\n" + MD,
    "overlaps deleted": BOX + "delete_atoms overlap 0.1 all all\n" + MD,
    "data file written first": BOX + "write_data d\nclear\nunits metal\natom_modify map yes\nread_data d\n" + MD,
    "respa": BOX + "run_style respa 1\n" + MD,
    "another style switched off": BOX + "pair_style lj/cut 3\npair_style none\n" + MD,
    "a style without forces": BOX + "pair_style zero 3\npair_coeff * *\n" + MD,
    "steps within a run": BOX + NVE + 'run 4 every 2 "include nothing.in"\n' + REPORT,
}
OTHERS = {
    "minimize": BOX + "fix hold all setforce 0 NULL NULL\nminimize 0 0 5 50\n" + REPORT,
    "rerun": BOX + NVE + "dump d all atom 2 d\nrun 4\nundump d\nrerun d dump x y z\n" + REPORT,
    "overlay": BOX + "pair_style hybrid/overlay lj/cut 3\n" + LJ + "run 0\n" + REPORT,
    "neighbours": BOX
    + "compute n all coord/atom cutoff 3\ncompute sum all reduce sum c_n\nthermo_style custom step c_sum\n"
    + 'thermo_modify norm no\nrun 0\nprint "$(c_sum)" file result',
    "phonons": BOX + "dynamical_matrix all regular 0.01 file result",
}
BONDS = BOX.replace("atom_modify", "atom_style bond\natom_modify").replace("1 box", "1 box bond/types 1")
LEFTOVER = "pair_style lj/cut 3\npair_coeff * * 0.1 2\n"
STOPPED = {
    "leftover pair style": (BOX + LEFTOVER + MD, "give `pair_style hybrid/overlay`"),
    "overlay of a restart file": (
        BOX + "pair_style hybrid/overlay lj/cut 3\n" + LJ + "write_restart r\nclear\nread_restart r\n" + MD,
        "written with `pair_style hybrid/overlay`",
    ),
    "leftover bonds": (BONDS + "bond_style harmonic\nbond_coeff 1 1 1\n" + MD, "`bond_style harmonic`"),
    "unknown mass": (BOX + "mass 1 12\n" + MD, "mass of type 1, 12, does not single out an element"),
}


def command(lammps, model, *options, ranks=1):
    return [*lammps.launcher(ranks), "hvdtrain", "lammps", model, "in.lmp", "--lmp", lammps.lmp, *options]


@pytest.fixture
def atoms(emt_model):
    return ase.Atoms("Cu3", POSITIONS, cell=[4, 4, 4], pbc=True, calculator=hvdtrain.Calculator(emt_model, "cpu"))


@pytest.fixture(scope="module")
def outcome(emt_model, lammps, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    inputs = RUNS | OTHERS
    (folder / "in.lmp").write_text(one_after_another(folder, inputs))
    for name in inputs:
        for file, text in FILES.items():
            (folder / name / file).write_text(text + "\n")
    job = harness.Job(None, *command(lammps, emt_model), cwd=folder).finish()
    assert "types are 1 Cu." in job.stdout
    return lambda name: np.loadtxt(folder / name / "result")


@pytest.mark.parametrize("name", RUNS)
def test_the_steps_equal_ases(outcome, atoms, name):
    VelocityVerlet(atoms, 5 * units.fs).run(4)
    assert np.linalg.norm(atoms.positions[0] - POSITIONS[0]) > 1e-4
    harness.assert_close(outcome(name), np.array([4, atoms.get_potential_energy(), *atoms.positions[0]]), 1e-6)


def test_setforce_acts_on_the_models_forces_in_a_minimization(outcome, atoms):
    _, energy, x, y, _ = outcome("minimize")
    assert energy < atoms.get_potential_energy() and x == POSITIONS[0][0] and y != POSITIONS[0][1]


def test_an_overlay_is_added_to_the_model(outcome, atoms):
    distances = neighbor_list("d", atoms, 3.0)
    pairs = 0.5 * (0.4 * ((2 / distances) ** 12 - (2 / distances) ** 6)).sum()
    assert outcome("overlay")[1] == pytest.approx(atoms.get_potential_energy() + pairs, abs=1e-6)


def test_computes_see_neighbours_as_far_as_the_model_does(outcome, atoms):
    assert outcome("neighbours") == len(neighbor_list("d", atoms, 3.0))


def test_rerun_finds_the_energy_again(outcome):
    harness.assert_close(outcome("rerun"), outcome("plain"), 1e-3)


def test_the_dynamical_matrix_is_the_models(outcome, atoms):
    def forces(shift):
        atoms.positions[0, 0] = POSITIONS[0][0] + shift
        return atoms.get_forces()

    harness.assert_close(outcome("phonons")[:3], (forces(-0.01) - forces(0.01)) / 0.02 / 63.546, 1e-7)


@pytest.mark.parametrize("name", STOPPED)
def test_an_input_that_would_lose_the_model_or_add_to_it_is_stopped(pypi, emt_model, tmp_path, name):
    text, message = STOPPED[name]
    (tmp_path / "in.lmp").write_text(text)
    error = harness.Job(None, "hvdtrain", "lammps", emt_model, "in.lmp", cwd=tmp_path).finish(2).stderr
    assert message in error and "Traceback" not in error and not (tmp_path / "result").exists()


def test_two_ranks_take_the_options_and_an_odd_path(lammps, emt_model, atoms, tmp_path):
    model = shutil.copy(emt_model, tmp_path / "a $b #c.safetensors")
    (tmp_path / "it's $x #1.lmp").write_text(BOX + "run ${steps}\n" + REPORT)
    words = command(lammps, model, "--elements", "Au", "--var", "steps", 0, "--dtype", "float32", ranks=2)
    words[words.index("in.lmp")] = "it's $x #1.lmp"
    output = harness.Job(None, *words, cwd=tmp_path).finish().stdout
    assert output.count("runs in float32 on cpu") == 1 and "on 2 procs" in output
    atoms.symbols = "Au3"
    harness.assert_close(np.loadtxt(tmp_path / "result")[1], atoms.get_potential_energy(), 1e-4)


def test_a_launcher_that_lammps_does_not_follow_is_refused(pypi, emt_model, tmp_path):
    (tmp_path / "in.lmp").write_text(BOX + MD)
    job = harness.Job(2, "hvdtrain", "lammps", emt_model, "in.lmp", cwd=tmp_path).finish(1)
    assert "started 2 ranks, but LAMMPS sees 1" in job.stdout and not (tmp_path / "result").exists()


def test_a_plugin_for_another_version_is_not_loaded(lammps, emt_model, tmp_path):
    headers = shutil.copytree(PYPI_PACKAGES / "lammps/include/lammps", tmp_path / "src")
    (headers / "version.h").write_text('#define LAMMPS_VERSION "29 Aug 2024"\n')
    (tmp_path / "in.lmp").write_text(BOX + MD)
    library = CONDA / "lib/liblammps.so" if lammps.name == "conda" else PYPI_PACKAGES / "lammps/liblammps.so"
    words = ["hvdtrain", "lammps", emt_model, "in.lmp", "--library", library, "--headers", headers]
    error = harness.Job(None, *words, cwd=tmp_path).finish(2).stderr
    assert "built for LAMMPS of 20240829, but this one is of 20250722" in error
    assert "did not load the pair style" in error and not (tmp_path / "result").exists()


def test_killing_the_command_leaves_no_process(pypi, emt_model, tmp_path):
    (tmp_path / "in.lmp").write_text(BOX + NVE + "run 0\n" + REPORT + "run 100000000\n")
    job = harness.Job(None, "hvdtrain", "lammps", emt_model, "in.lmp", cwd=tmp_path)
    harness.wait_until((tmp_path / "result").exists)
    assert len(job.processes()) == 3
    psutil.Process(job.process.pid).kill()
    job.finish(None, timeout=20)
    harness.wait_until(lambda: not job.processes(), timeout=20)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model"], "Give a model and an input"),
        (["model", "missing.lmp"], "There is no file missing.lmp"),
        (["model", __file__, "--lmp", "nowhere/lmp"], "No `lmp` was found for nowhere/lmp"),
        (["--plugin", "--headers", "."], "has no pair.h"),
    ],
)
def test_wrong_arguments_are_named(words, message, capsys):
    assert main(["lammps", *words]) == 2 and message in capsys.readouterr().err
