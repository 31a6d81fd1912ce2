"""Kills a rank or the launcher at random moments, resumes on 1 to 4 ranks, and compares with the unbroken run.

python -m tests.chaos SCRATCH [--kills 50] [--seed 0]
"""

import argparse
import json
import random
import shutil
import time
from pathlib import Path

import psutil

import hvdtrain
from tests import harness, samples

PHASES = {"preparation": 2, "training": 10, "validation": 2, "saving": 6}  # and the latest call to strike at
KILLS_PER_RUN = 10


def kill_once(folder, phase, generator):
    ranks = generator.randint(1, 4)
    if phase == "preparation":
        for store in (folder / "cache").glob("*/about.json"):
            shutil.rmtree(store.parent)
    (folder / "now").unlink(missing_ok=True)
    call = generator.randint(1, PHASES[phase])
    job = harness.python_job(ranks, "tests.programs.announcing", phase, call, "c.yaml", cwd=folder)
    harness.wait_until(lambda: ranks_of(job, ranks) or job.process.poll() is not None)
    victims = {"the launcher": psutil.Process(job.process.pid)} | ranks_of(job, ranks)
    name = generator.choice(sorted(victims))
    harness.wait_until(lambda: (folder / "now").exists() or job.process.poll() is not None)
    time.sleep(generator.uniform(0, 0.06))
    assert job.process.poll() is None, job.finish(None).stderr
    victims[name].kill()
    job.finish(status=None)
    harness.wait_until(lambda: not job.processes(), timeout=30)
    print(f"killed {name} of {ranks} in {phase}; status {harness.status(folder / 'run')}", flush=True)


def ranks_of(job, ranks):
    found = {}
    for process in job.processes():
        environment = process.info["environ"]
        if "HOROVOD_RANK" in environment and process.name().startswith("python"):
            found[f"rank {environment['HOROVOD_RANK']}"] = process
    return found if len(found) == ranks else {}


def chaos(scratch, kills, seed):
    generator = random.Random(seed)
    scratch.mkdir(parents=True, exist_ok=True)
    samples.write_all(scratch)
    # Three epochs for each kill, so that a run cannot finish before its last one.
    sections = {"training": {"epochs": 3 * min(kills, KILLS_PER_RUN), "checkpoint_every": 4}, "optimizer": {"lr": 0.01}}
    hvdtrain.train(samples.config(scratch, scratch / "unbroken", **sections))
    phases = [*PHASES] * kills
    for first in range(0, kills, KILLS_PER_RUN):
        (folder := scratch / f"from-kill-{first}").mkdir()
        config = samples.config(scratch, "run", data={"cache": "cache"}, **sections)
        (folder / "c.yaml").write_text(json.dumps(config))
        for phase in phases[first : min(kills, first + KILLS_PER_RUN)]:
            kill_once(folder, phase, generator)
        harness.Job(generator.randint(1, 4), "hvdtrain", "c.yaml", cwd=folder).finish()
        harness.assert_same_run(folder / "run", scratch / "unbroken")
        assert not list(folder.rglob("*.partial"))
        print("This run equals the unbroken one.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chaos(arguments.scratch.absolute(), arguments.kills, arguments.seed)
