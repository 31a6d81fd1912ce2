"""A real LAMMPS under a real mpirun, and the script for MD on a real SLURM."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk

import hvdtrain
from hvdtrain.deploy.lammps.loading import find_library
from tests import harness
from tests.test_dynamics import model  # noqa: F401
from tests.test_launchers import slurm  # noqa: F401

SCRIPT = Path(__file__).parents[1] / "slurm/md.sbatch"

# A slab in a triclinic box. It drifts through all regions, and leaves some ranks without atoms on the way.
INPUT = """units metal
processors * 1 1
lattice fcc 3.8
region box prism 0 8 0 2 0 2 1 0 0
create_box 2 box
region slab block 1.1 4.6 INF INF INF INF
create_atoms 1 region slab
mass 1 63.546
mass 2 196.97
region middle block 2.1 2.9 INF INF INF INF
set region middle type 2
variable vx atom "40+2*sin(3*x+y)"
variable vy atom "2*sin(x+5*z)"
velocity all set v_vx v_vy 1 units box
compute each all stress/atom NULL virial
compute sum all reduce sum c_each[1] c_each[4]
compute virial all pressure NULL virial
fix first all store/state 0 x y z
compute owner all property/atom proc
fix began all store/state 0 c_owner
fix md all nve
timestep 0.002
thermo_style custom step pe c_sum[1] c_sum[2] c_virial[1] c_virial[4] vol
thermo_modify norm no
dump out all custom 200 out.dump f_first[1] f_first[2] f_first[3] type xu yu zu c_each[*] f_began c_owner
dump_modify out format float %.15g
run ${steps}
print "$(pe) $(c_sum[1]) $(c_sum[2]) $(c_virial[1]) $(c_virial[4]) $(vol)" file out.txt
"""


def results(folder):
    """Atoms are numbered by their rank, so they are put in the order of their first positions."""
    table = np.loadtxt((folder / "out.dump").read_text().split("c_owner")[-1].splitlines())
    return table[np.lexsort(table[:, :3].round(6).T)], np.loadtxt(folder / "out.txt")


@pytest.fixture(scope="module")
def lammps(model, tmp_path_factory):  # noqa: F811
    if find_library() is None or not shutil.which("mpirun"):
        pytest.skip("needs LAMMPS's shared library and Open MPI's mpirun")

    def run(ranks, text=INPUT, status=0, launcher=("mpirun", "--allow-run-as-root", "--oversubscribe", "-np")):
        folder = tmp_path_factory.mktemp("lammps")
        (folder / "in.lmp").write_text(text)
        command = ["hvdtrain", "lammps", model, "in.lmp", "--var", "steps", 200]
        if ranks > 1:
            command = [*launcher, ranks, *command]
        return folder, harness.Job(None, *command, "--device", "cpu", cwd=folder).finish(status)

    return run


@pytest.fixture(scope="module")
def serial(lammps):
    return results(lammps(1)[0])


def test_stress_per_atom_is_the_calculators_and_sums_to_the_pressure(serial, model):  # noqa: F811
    table, (_, *summed, xx, xy, volume) = serial
    cell = 3.8 * np.array([[8, 0, 0], [1, 2, 0], [0, 0, 2]])
    atoms = Atoms(np.where(table[:, 3] == 1, 29, 79), table[:, 4:7], cell=cell, pbc=True)
    expected = hvdtrain.Calculator(model, "cpu").get_property("stresses", atoms)[:, [0, 1, 2, 5, 4, 3]] * volume
    np.testing.assert_allclose(table[:, 7:13] * units.bar, expected, atol=1e-6 * np.abs(expected).max())
    np.testing.assert_allclose(summed, [-xx * volume, -xy * volume], rtol=1e-9)


@pytest.mark.parametrize("ranks", [2, 4])
def test_200_steps_with_atoms_crossing_regions_give_the_same_trajectory(lammps, serial, ranks):
    folder, job = lammps(ranks)
    table, totals = results(folder)
    assert (table[:, -1] != table[:, -2]).mean() > 0.5 and job.stdout.count("types are 1 Cu, 2 Au") == 1
    harness.assert_close(table[:, 4:7], serial[0][:, 4:7], 1e-8)
    np.testing.assert_allclose(table[:, 7:13], serial[0][:, 7:13], atol=1e-8 * np.abs(table[:, 7:13]).max())
    np.testing.assert_allclose(totals, serial[1], rtol=1e-8)


def test_a_fault_in_one_domain_is_reported_once_and_ends_all_ranks(lammps):
    twice = "create_atoms 1 single 7 1 1\n" * 2
    _, job = lammps(2, INPUT.replace("run $", twice + "run $"), status=2)
    assert job.stderr.count("are in the same place") == 1 and "Traceback" not in job.stderr


def test_a_launcher_that_lammps_does_not_follow_is_refused(lammps):
    _, job = lammps(2, status=1, launcher=("horovodrun", "--gloo", "-np"))
    assert job.stderr.count("started 2 ranks, but LAMMPS sees 1") == 1


def test_the_md_script_runs_lammps_and_ase_on_two_nodes(slurm, serial, model, tmp_path):  # noqa: F811
    (tmp_path / "in.lmp").write_text(INPUT)
    (tmp_path / "md.py").write_text(
        "import sys, hvdtrain\nfrom ase.build import bulk\n"
        "calculator = hvdtrain.Calculator(sys.argv[1], distributed=True)\n"
        "print('energy', calculator.ranks.size, calculator.get_potential_energy(bulk('Cu').repeat(4)))\n"
    )
    options = ["--ntasks-per-node=1", "--cpus-per-task=1", f"--chdir={tmp_path}", "--export=ALL,HVDTRAIN_INTERFACE=lo"]
    for name, arguments in {"lammps": [model, "in.lmp", "--var", "steps", 200], "ase": ["md.py", model]}.items():
        slurm("sbatch", "--wait", *options, f"--output={name}.log", SCRIPT, *arguments, check=False)
    log = (tmp_path / "lammps.log").read_text()
    assert "on 2 procs for 200 steps" in log, log
    harness.assert_close(results(tmp_path)[0][:, 4:7], serial[0][:, 4:7], 1e-8)
    expected = hvdtrain.Calculator(model, "cpu").get_potential_energy(bulk("Cu").repeat(4))
    printed = [float(text) for text in re.findall(r"energy 2 (\S+)", (tmp_path / "ase.log").read_text())]
    harness.assert_close(printed, [expected] * 2, 1e-9)
