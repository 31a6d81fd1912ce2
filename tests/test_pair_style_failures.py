"""What the pair style refuses, and what is left when one of its processes dies."""

import pytest

from tests import harness
from tests.test_pair_style import CRYSTAL, MODEL

HEAT_FLUX = """compute k all ke/atom
compute p all pe/atom
compute s all stress/atom NULL virial
compute j all heat/flux k p s
"""
WRONG_IN_ANY_BUILD = {
    "heat flux": (CRYSTAL + MODEL + HEAT_FLUX, "compute heat/flux is wrong for a many-body model"),
    "centroid": (
        CRYSTAL + MODEL + "compute s all centroid/stress/atom NULL virial\n",
        "does not support compute centr",
    ),
    "group/group": (CRYSTAL + MODEL + "compute g all group/group all\n", "does not support compute group/group"),
}
WRONG = {
    "tally": (CRYSTAL + MODEL + "compute t all pe/tally all\n", "a tally compute sums over pairs"),
    "units": (CRYSTAL.replace("metal", "lj") + MODEL, "`units lj`, which is not converted"),
    "element": (CRYSTAL + MODEL.replace("Au", "Ag"), "Type 2 is Ag, but the model knows only Cu Au"),
    "types": (CRYSTAL + MODEL.replace("* *", "1 1"), "must start with * *"),
    "file": (CRYSTAL + MODEL.replace("${model}", "nothing.safetensors"), "nothing.safetensors"),
    "spread": (CRYSTAL + MODEL + "fix s all pair 1 hvdtrain spread 0\n", "one model has no spread"),
    "charge": (CRYSTAL + MODEL.replace("hvdtrain", "hvdtrain charge 1"), "charge 1 is not in the training data"),
    "same place": (CRYSTAL + "create_atoms 1 single 0.2 0.2 0.2\n" * 2 + MODEL, "49 and 50 are in the same place"),
}


def assert_refused_once(lammps, folder, model, text, message, ranks=1):
    job = lammps.start(folder, text + "run 1\nprint done file result", "-var", "model", model, ranks=ranks).finish(None)
    errors = [line for line in job.stdout.splitlines() if line.startswith("ERROR")]
    assert len(errors) == 1 and message in errors[0], job.stdout + job.stderr
    assert job.process.returncode and "Traceback" not in job.stderr and not (folder / "result").exists()
    harness.wait_until(lambda: not job.processes(), timeout=20)


@pytest.mark.parametrize("name", WRONG_IN_ANY_BUILD)
def test_what_cannot_be_right_is_refused(lammps, emt_model, tmp_path, name):
    assert_refused_once(lammps, tmp_path, emt_model, *WRONG_IN_ANY_BUILD[name])


@pytest.mark.parametrize("name", WRONG)
def test_bad_input_gets_one_message(pypi, emt_model, tmp_path, name):
    assert_refused_once(pypi, tmp_path, emt_model, *WRONG[name], ranks=2 if name in ("file", "same place") else 1)


def start_endless_md(lammps, model, folder, ranks):
    """Return a job that is taking steps, and one of its workers."""
    text = CRYSTAL + MODEL + "fix md all nve\nrun 0\nprint begun file result\nrun 100000000"
    job = lammps.start(folder, text, "-var", "model", model, ranks=ranks)
    harness.wait_until((folder / "result").exists)
    return job, next(process for process in job.processes() if "hvdtrain.deploy.lammps.worker" in process.cmdline())


def test_lammps_stops_with_a_message_if_the_models_process_dies(lammps, emt_model, tmp_path):
    job, worker = start_endless_md(lammps, emt_model, tmp_path, ranks=2)
    worker.kill()
    job.finish(None, timeout=60)
    assert job.process.returncode and "The model's process was ended by signal 9" in job.stdout
    harness.wait_until(lambda: not job.processes(), timeout=20)


def test_no_worker_outlives_a_killed_lammps(lammps, emt_model, tmp_path):
    job, worker = start_endless_md(lammps, emt_model, tmp_path, ranks=1)
    worker.parent().kill()
    job.finish(None, timeout=20)
    harness.wait_until(lambda: not job.processes(), timeout=20)
