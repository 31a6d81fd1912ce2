"""Two ranks beside two independent processes, over whole epochs of the run that a user would start.

The config names only the output and the data. The runs are watched from outside, by the wall clock, so an epoch
includes its validation and all that the run writes: the model, the metrics, and checkpoints when they are due.
Each independent process runs the whole job. Their summed rate is what the two cores can do with no exchange, no
waiting and no repeated update.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from benchmarks.harness import Job, Options, records, spread, start_training
from benchmarks.inputs import ACAC, data_file, mlearn_silicon, nbmotaw

RANKS = 2


def data_sets(options: Options) -> dict[str, Path]:
    return {
        "mlearn Si": mlearn_silicon(options),
        "NbMoTaW": nbmotaw(options),
        "acetylacetone": data_file(ACAC, options),
    }


def whole_epochs(options: Options) -> Iterator[str]:
    """Frames a second over whole epochs: two ranks over the sum of two independent processes."""
    for name, data in data_sets(options).items():
        apart = np.zeros(options.turns)
        together = np.zeros(options.turns)
        for turn in range(options.turns):
            folder = options.folder / name / f"turn-{turn}"
            apart[turn] = frames_per_second(data, [1] * RANKS, folder / "apart", options)
            together[turn] = frames_per_second(data, [RANKS], folder / "together", options)
        yield f"{name}: an efficiency of {spread(together / apart, '.1%')}"
        yield f"  {RANKS} ranks: {spread(together, '.1f', ' frames/s')}"
        yield f"  {RANKS} independent processes, summed: {spread(apart, '.1f', ' frames/s')}"


def frames_per_second(data: Path, ranks_by_job: Sequence[int], folder: Path, options: Options) -> float:
    """Run the jobs at the same time, and return the sum of their rates of training frames.

    All go on until each has been timed for long enough, so that none ever has the machine to itself.
    """
    config = {"data": {"train": data}, "device": options.device}
    least_seconds = options.seconds(default_minutes=0.5)
    with _on_cores(sum(ranks_by_job)), ExitStack() as stack:
        runs = []
        for number, ranks in enumerate(ranks_by_job):
            job = stack.enter_context(start_training(config, folder / f"job-{number}", ranks))
            runs.append(WatchedRun(job))
        while any(run.timed_seconds() < least_seconds for run in runs):
            time.sleep(0.2)
            all_running = all(run.job.is_running() for run in runs)
            for run in runs:
                run.look()
            if not all_running:
                break
        return sum(run.frames_per_second() for run in runs)


class WatchedRun:
    """The times at which a job's epochs end. The first epoch warms up, so timing begins at its end."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._folder = job.folder / "run"
        self._end_times: dict[int, float] = {}

    def look(self) -> None:
        """Note the newest epoch. The time is that at which status.json was written, however late this look is."""
        try:
            with (self._folder / "status.json").open() as file:
                status = json.load(file)
                written = os.fstat(file.fileno()).st_mtime
        except FileNotFoundError:
            return
        if status["state"] == "running" and status["epoch"] > 0:
            self._end_times.setdefault(status["epoch"], written)

    def timed_seconds(self) -> float:
        if not self._end_times:
            return 0.0
        return max(self._end_times.values()) - min(self._end_times.values())

    def frames_per_second(self) -> float:
        if len(self._end_times) < 2:
            sys.exit(f"No whole epoch of {self._folder} was timed.")
        epochs = max(self._end_times) - min(self._end_times)
        return epochs * records(self._folder, "train")[0]["frames"] / self.timed_seconds()


@contextmanager
def _on_cores(count: int) -> Iterator[None]:
    """Keep the jobs that start inside to that many cores, so that Horovod's threads get no spare one."""
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < count:
        sys.exit(f"This part needs {count} cores.")
    os.sched_setaffinity(0, cores[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
