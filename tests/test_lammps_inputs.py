"""However an input is arranged, it runs with the model or is stopped, in the system's LAMMPS and in conda-forge's."""

import ctypes.util
import re
from datetime import datetime
from pathlib import Path

import ase
import numpy as np
import pytest
from ase import units
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list

import hvdtrain
from hvdtrain.data.example import copper_gold_frames
from hvdtrain.deploy.lammps.loading import load_library
from hvdtrain.deploy.lammps.refusals import problem_with
from tests import harness, samples

CONDA_LIBRARY = Path(__file__).parents[1] / ".venv-lammps/lib/liblammps.so"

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
FILES = {"box.in": BOX, "md.in": MD, "all of it.in": BOX + MD, "endless.in": "include endless.in"}
FILES["gcmc.in"] = "fix mc all gcmc 1 1 0 1 7 300 -1 0.1 full_energy"
LJ = "pair_coeff * * lj/cut 0.1 2.0\n"
ATOM_ENERGIES = """compute each all pe/atom
compute sum all reduce sum c_each
thermo_style custom step pe c_sum
thermo_modify norm no
"""

# Each comes to the same four steps.
RUNS = {
    "plain": BOX + MD,
    "quoted include": BOX + 'include "md.in"',
    "include by variable": BOX + "variable file string md.in\ninclude ${file}",
    "box and run in one include": "include 'all of it.in' # it's all there",
    "include of a file that the input writes": BOX + NVE + 'print "run 4" file new.in\ninclude new.in\n' + REPORT,
    "command in a variable": BOX + 'variable c string "include md.in"\n$c',
    "leading clear": "clear\n" + BOX + MD,
    "clear in a loop": "variable i loop 2\nlabel top\nclear\ninclude box.in\n" + MD + "next i\njump SELF top",
    "restart after clear": BOX + NVE + "run 2\nwrite_restart r\nclear\nread_restart r\n" + MD.replace("run 4", "run 2"),
    "jump to a file": 'jump "all of it.in"\nno such command',
    "box and run in an if": 'if "1 > 0" then "include box.in" "include md.in"',
    "branches": BOX
    + """variable word string two
if "${word} == one" then quit elif $(1>2) quit &
    elif "${word} == two" "if '0' then quit else 'include md.in'" else quit""",
    "nested loops with a break": BOX
    + NVE
    + """variable a loop 2
label outer
  variable b loop 9
  label inner
    if "$b > 2" then "jump SELF break"
    run 1
  next b
  jump in.lmp inner
  label break
  variable b delete
next a
jump SELF outer
"""
    + REPORT,
    "jump from within a run": BOX
    + NVE
    + "run 4 every 2 \"if '$(step) > 1' then 'jump SELF end'\"\nquit\nlabel end\n"
    + REPORT,
    "quoted text": BOX + 'print """\nclear # $(1+1)\njump SELF\n"""\nprint "unfix hvdtrain"\n' + MD,
    "replicate after a label": BOX + "label here\nreplicate 1 1 1\n" + MD,
    "overlaps deleted in a loop": BOX + "label here\ndelete_atoms overlap 0.1 all all\n" + MD,
    "data file written first": BOX + "write_data d\nclear\nunits metal\natom_modify map yes\nread_data d\n" + MD,
    "respa that takes no step": BOX + "run_style respa 2 2\nrun_style verlet\n" + MD,
    "harmless styles": BOX
    + "pair_style zero 3\npair_coeff * *\nspecial_bonds lj/coul 1.0 1 1\nneigh_modify exclude none\n"
    + "compute model all pe pair fix\n"
    + MD,
    "variables in a fix": BOX + "variable s string nve\ntimestep 0.005\nfix md all $s\nrun $(2*2)\n" + REPORT,
    "step reset": BOX + NVE + "run 2\nreset_timestep 0\nrun 0\nreset_timestep 2\nrun 1\nrun 1 pre no\n" + REPORT,
}
OTHERS = {
    "minimize": BOX + "fix hold all setforce 0 NULL NULL\nminimize 0 0 5 50\n" + REPORT,
    "rerun": BOX + NVE + "dump d all atom 2 d\nrun 4\nundump d\nrerun d dump x y z\n" + REPORT,
    "atom energies": BOX + ATOM_ENERGIES + 'minimize 0 0 5 50\nprint "$(pe) $(c_sum)" file result',
    "overlay": BOX + "pair_style hybrid/overlay lj/cut 3\n" + LJ + "run 0\n" + REPORT,
    "neighbours": BOX
    + "compute n all coord/atom cutoff 3\ncompute sum all reduce sum c_n\nthermo_style custom step c_sum\n"
    + 'thermo_modify norm no\nrun 0\nprint "$(c_sum)" file result',
    "swaps": BOX.replace("create_box 1", "create_box 2")
    + "mass 2 196.97\nfix mc all atom/swap 1 1 7 0.001 ke no types 1 2\nvariable first loop 3\nlabel top\n"
    + 'set group all type 1\nset atom ${first} type 2\nrun 12\nprint "$(pe)" append result\nnext first\njump SELF top',
    "phonons": BOX + "dynamical_matrix all regular 0.01 file result",
}
STOPPED = {
    "respa": (BOX + "run_style respa 2 2\n" + MD, "Use run_style verlet"),
    "unfix by variable": (BOX + NVE + "variable f string hvdtrain\nunfix $f\n" + MD, "would remove the model's forces"),
    "respa within a run": (BOX + NVE + 'run 4 every 2 "run_style respa 2 2"\n' + REPORT, "model_was_not_called"),
    "unfix within a run": (BOX + NVE + 'variable u string unfix\nrun 4 every 2 "$u hvdtrain"\n' + REPORT, "a loop"),
    "fix replaced": (BOX + NVE + "fix hvdtrain all external pf/array 1\n" + MD, "ERROR"),
    "gcmc": (BOX + FILES["gcmc.in"].removesuffix("full_energy") + "\n" + MD, "leaves out the model"),
    "gcmc in an include": (BOX + 'if "1" then "include gcmc.in"\n' + MD, "gcmc.in: `fix mc all gcmc"),
    "widom by variable": (BOX + "variable s string widom\nfix w all $s 1 1 1 7 300\n" + MD, "leaves out the model"),
    "gcmc within a run": (BOX + f"run 4 every 2 \"if '1' then '{FILES['gcmc.in']}'\"\n" + MD, "leaves out the model"),
    "include within a run": (BOX + 'run 4 every 2 "include gcmc.in"\n' + MD, "Write a loop"),
    "exclusion": (BOX + "neigh_modify every 1 exclude type 1 1\n" + MD, "Remove `exclude`"),
    "group/group": (BOX + "compute g all group/group all\n" + MD, "would leave out the model"),
    "heat flux": (BOX + "compute j all heat/flux k p s\n" + MD, "many-body model"),
    "leftover pair style": (BOX + "pair_style lj/cut 3\npair_coeff * * 0.1 2\n" + MD, "hybrid/overlay"),
    "bonds of a restart file": (
        BOX.replace("atom_modify", "atom_style bond\natom_modify").replace(
            "create_box 1 box", "create_box 1 box bond/types 1 extra/bond/per/atom 1 extra/special/per/atom 2"
        )
        + "pair_style hybrid/overlay zero 3\npair_coeff * * zero\nbond_style harmonic\nbond_coeff 1 1 1\n"
        + "create_bonds single/bond 1 2 3\nwrite_restart r\nclear\nread_restart r\n"
        + MD,
        "Another potential adds its forces",
    ),
    "missing label": (BOX + "jump SELF nowhere\n" + MD, "no `label nowhere`"),
    "endless include": ("include endless.in", "includes itself"),
}
INPUTS = RUNS | OTHERS | {name: text for name, (text, _) in STOPPED.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    data = {"train": samples.write(folder / "a.xyz", copper_gold_frames(6, 0)), "validation": 0, "test": []}
    return hvdtrain.train(samples.config("", folder / "run", data=data, training={"epochs": 1})).model


@pytest.fixture
def atoms(model):
    return ase.Atoms("Cu3", POSITIONS, cell=[4, 4, 4], pbc=True, calculator=hvdtrain.Calculator(model, "cpu"))


@pytest.fixture(scope="module", params=["system", "conda"])
def library(request):
    if request.param == "system":
        return ctypes.util.find_library("lammps") or pytest.skip("needs the system's LAMMPS library")
    return CONDA_LIBRARY if CONDA_LIBRARY.exists() else pytest.skip("needs conda-forge's LAMMPS: run `make lammps`")


@pytest.fixture(scope="module")
def outcome(model, library, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("input") for name in INPUTS}
    for name, folder in folders.items():
        for file, text in (FILES | {"in.lmp": INPUTS[name]}).items():
            (folder / file).write_text(text + "\n")
    harness.python_job(None, "tests.programs.lammps_inputs", model, library, *folders.values()).finish()

    def read(name, succeeds=True):
        status, output, result = (folders[name] / file for file in ("status", "output", "result"))
        assert status.read_text() in (["0"] if succeeds else ["1", "2"]), output.read_text()
        assert result.exists() == succeeds and "Traceback" not in output.read_text(), output.read_text()
        return np.loadtxt(result) if succeeds else output.read_text()

    read.log = (folders["plain"] / "output").read_text()
    return read


@pytest.mark.parametrize("name", RUNS)
def test_the_steps_equal_ases(outcome, atoms, name):
    VelocityVerlet(atoms, 5 * units.fs).run(4)
    assert np.linalg.norm(atoms.positions[0] - POSITIONS[0]) > 1e-4
    harness.assert_close(outcome(name), np.array([4, atoms.get_potential_energy(), *atoms.positions[0]]), 1e-6)


@pytest.mark.parametrize("name", STOPPED)
def test_an_input_that_would_lose_the_model_or_its_way_is_stopped(outcome, name):
    assert STOPPED[name][1] in outcome(name, succeeds=False)


def test_setforce_acts_on_the_models_forces_in_a_minimization(outcome, atoms):
    _, energy, x, y, _ = outcome("minimize")
    assert energy < atoms.get_potential_energy() and x == POSITIONS[0][0] and y != POSITIONS[0][1]


def test_the_atoms_energies_sum_to_the_energy_in_a_minimization(outcome, atoms):
    energy, summed = outcome("atom energies")
    assert energy < atoms.get_potential_energy() and summed == pytest.approx(energy, abs=1e-9)


def test_an_overlay_is_added_to_the_model(outcome, atoms):
    distances = neighbor_list("d", atoms, 3.0)
    pairs = 0.5 * (0.4 * ((2 / distances) ** 12 - (2 / distances) ** 6)).sum()
    assert outcome("overlay")[1] == pytest.approx(atoms.get_potential_energy() + pairs, abs=1e-6)


def test_computes_see_neighbours_as_far_as_the_model_does(outcome, atoms):
    assert outcome("neighbours") == len(neighbor_list("d", atoms, 3.0))


def test_cold_swaps_go_down_to_the_models_best_arrangement(outcome, atoms):
    energies = []
    for symbols in ("AuCuCu", "CuAuCu", "CuCuAu"):
        atoms.symbols = symbols
        energies.append(atoms.get_potential_energy())
    assert np.ptp(energies) > 1e-4
    assert outcome("swaps") == pytest.approx([min(energies)] * 3, abs=1e-6)  # from each of the three


@pytest.mark.parametrize(
    "command",
    [
        *(f"fix f all {style} 1" for style in ("sgcmc", "hmc", "bond/swap", "mol/swap", "gcmc/omp", "adapt/fep")),
        *(f"compute c all {style} all" for style in ("pe/tally", "stress/mop", "pair/local", "born/matrix", "fep")),
        "compute c all centroid/stress/atom NULL virial",
        "compute c all pe/atom pair",
        "compute c all stress/atom NULL ke pair",
        "special_bonds amber",
        "fix_modify hvdtrain virial no",
        "pair_style eam/alloy/opt",
        "pair_style hybrid sw lj/cut 3",
        "bond_style harmonic",
        "kspace_style pppm 1e-4",
        "dimension 2",
    ],
)
def test_other_commands_that_would_be_wrong_are_known(command):
    assert problem_with(command.split(), has_overlay=False)


def test_rerun_finds_the_energy_again(outcome):
    harness.assert_close(outcome("rerun"), outcome("plain"), 1e-3)


@pytest.mark.parametrize("library", ["conda"], indirect=True)  # Debian's lacks the command
def test_the_dynamical_matrix_is_the_models(outcome, atoms):
    def forces(shift):
        atoms.positions[0, 0] = POSITIONS[0][0] + shift
        return atoms.get_forces()

    harness.assert_close(outcome("phonons")[:3], (forces(-0.01) - forces(0.01)) / 0.02 / 63.546, 1e-7)


def test_the_version_that_is_asked_for_admits_the_tested_one(outcome):
    with pytest.raises(hvdtrain.InputError, match="or later") as refusal:
        load_library(ctypes.util.find_library("m"))
    asked, tested = (re.search(r"\d+ \w{3} \d{4}", text)[0] for text in (str(refusal.value), outcome.log))
    assert datetime.strptime(asked, "%d %b %Y") <= datetime.strptime(tested, "%d %b %Y")


@pytest.mark.full
def test_the_command_finds_and_loads_condas_library_and_keeps_its_runtimes_to_itself(
    model, atoms, tmp_path, monkeypatch
):
    if not CONDA_LIBRARY.exists():
        pytest.skip("needs conda-forge's LAMMPS: run `make lammps`")
    (tmp_path / "lmp").symlink_to(CONDA_LIBRARY.parents[1] / "bin/lmp")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    (tmp_path / "in.lmp").write_text(BOX + "shell env > variables\nrun 0\n" + REPORT)
    assert "22 Jul 2025" in harness.Job(None, "hvdtrain", "lammps", model, "in.lmp", cwd=tmp_path).finish().stdout
    harness.assert_close(np.loadtxt(tmp_path / "result")[1], atoms.get_potential_energy(), 1e-6)
    assert "libstdc++" not in (tmp_path / "variables").read_text()
