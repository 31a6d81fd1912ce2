"""Starts the contenders of a benchmark, and lets them take turns."""

import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.common import launcher


class Job(NamedTuple):
    code: Path  # the folder that holds its hvdtrain
    config: dict[str, Any]
    ranks: int = 1
    task: str = "train"  # with "md", the config first trains the model
    worker: Path = Path(__file__).with_name("release_worker.py")
    python: Path | str = sys.executable


class _Running:
    """Named pipes reach every rank, which horovodrun's standard input does not."""

    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        self._folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "config.yaml").write_text(json.dumps(job.config | {"output": str(folder / "run")}))
        options: dict[str, Any] = {
            "cwd": folder,
            "env": os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONPATH": str(job.code)},
            "stdout": stack.enter_context((folder / "log").open("w")),
            "stderr": subprocess.STDOUT,
        }
        if job.task == "md" and subprocess.call([sys.executable, "-m", "hvdtrain", "config.yaml"], **options):
            self._fail()

        def pipe(name: str) -> Any:
            os.mkfifo(folder / name)
            return stack.enter_context((folder / name).open("r+b", buffering=0))  # both ends, so that it never waits

        self._orders = [pipe(f"orders{rank}") for rank in range(job.ranks)]
        self._answers = [pipe(f"answers{rank}") for rank in range(job.ranks)]
        command = [*launcher(job.ranks), job.python, job.worker, job.task, folder]
        self._process = psutil.Popen(list(map(str, command)), **options)
        stack.callback(self._stop)

    def order(self, steps: int) -> None:
        for pipe in self._orders:
            pipe.write(b"%d\n" % steps)

    def answers(self) -> list[dict[str, float]]:
        for pipe in self._answers:
            while not select.select([pipe], [], [], 1)[0]:
                if self._process.poll() is not None:
                    self._fail()
        return [json.loads(pipe.readline()) for pipe in self._answers]

    def _fail(self) -> None:
        sys.exit((self._folder / "log").read_text())

    def _stop(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*self._process.children(recursive=True), self._process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()


def take_turns(contenders: Mapping[str, Sequence[Job]], steps: int, turns: int) -> dict[str, dict[str, list[float]]]:
    """By contender, the seconds of a step and the peak memory so far, in each turn.

    A contender's jobs run at the same time, and their mean time and largest memory count. A first
    turn warms up and is left out.
    """
    results: dict[str, dict[str, list[float]]] = {name: {"seconds": [], "memory": []} for name in contenders}
    with contextlib.ExitStack() as stack:
        running = {name: [_Running(job, stack) for job in jobs] for name, jobs in contenders.items()}
        for turn in range(turns + 1):
            for name, jobs in running.items():
                for job in jobs:
                    job.order(steps if turn else min(steps, 5))
                answers = [answer for job in jobs for answer in job.answers()]
                for key, values in results[name].items() if turn else ():
                    values.append((max if key == "memory" else statistics.mean)(answer[key] for answer in answers))
    return results
