"""The script for MD on a real SLURM."""

import re

from ase.build import bulk

import hvdtrain
from tests import harness
from tests.lammps_tools import PYPI, ROOT, assert_equals_ase, dump, frames
from tests.test_launchers import slurm  # noqa: F401
from tests.test_pair_style import SLAB


def test_the_md_script_runs_lammps_and_ase_on_two_nodes(pypi, slurm, emt_model, tmp_path, monkeypatch):  # noqa: F811
    (tmp_path / "in.lmp").write_text(SLAB + dump(every=10) + "run ${steps}\n")
    (tmp_path / "md.py").write_text(
        "import sys, hvdtrain\nfrom ase.build import bulk\n"
        "calculator = hvdtrain.Calculator(sys.argv[1], distributed=True)\n"
        "print('energy', calculator.ranks.size, calculator.get_potential_energy(bulk('Cu').repeat(4)))\n"
    )
    options = ["--ntasks-per-node=1", "--cpus-per-task=1", f"--chdir={tmp_path}", "--export=ALL,HVDTRAIN_INTERFACE=lo"]
    monkeypatch.setitem(slurm.environment, "PATH", f"{PYPI}/bin:{slurm.environment['PATH']}")  # for its mpirun
    for name, arguments in {"lammps": [emt_model, "in.lmp", "--var", "steps", 20], "ase": ["md.py", emt_model]}.items():
        slurm("sbatch", "--wait", *options, f"--output={name}.log", ROOT / "slurm/md.sbatch", *arguments, check=False)
    log = (tmp_path / "lammps.log").read_text()
    assert "on 2 procs for 20 steps" in log, log
    calculator = hvdtrain.Calculator(emt_model, "cpu")
    assert_equals_ase(frames(tmp_path)[2], calculator)
    expected = calculator.get_potential_energy(bulk("Cu").repeat(4))
    printed = [float(text) for text in re.findall(r"energy 2 (\S+)", (tmp_path / "ase.log").read_text())]
    harness.assert_close(printed, [expected] * 2, 1e-9)
