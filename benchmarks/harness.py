"""What the three commands share: their options, starting jobs, and summing up repeated figures."""

import argparse
import json
import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar
from unittest import mock

import psutil

REPOSITORY = Path(__file__).parents[1]
MACE_PYTHON = REPOSITORY / ".venv-mace/bin/python"
# That of MACE's README, with a model and a batch that suit a CPU.
MACE_RECIPE = [
    *("--energy_key=energy", "--forces_key=forces", "--E0s=average", "--hidden_irreps=32x0e+32x1o", "--r_max=5.0"),
    *("--batch_size=5", "--ema", "--ema_decay=0.99", "--amsgrad", "--default_dtype=float32", "--plot=False"),
]

Config = dict[str, Any]
T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    """What a part is given: an empty folder, and the command's options."""

    folder: Path
    device: str
    turns: int
    minutes: float | None
    quick: bool

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def seconds(self, default_minutes: float) -> float:
        """Return the time budget of a part that has one."""
        if self.minutes is not None:
            return 60 * self.minutes
        return self.size(60 * default_minutes, quick=2)


Part = Callable[[Options], Iterator[str]]


def run_parts(description: str, parts: Mapping[str, Part]) -> None:
    """Run the parts that the command line names, and print each line that they yield."""
    listing = [f"  {name:17}{part.__doc__.splitlines()[0]}" for name, part in parts.items()]
    parser = argparse.ArgumentParser(
        description=description,
        epilog="\n".join(["parts:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", metavar="PART", nargs="*", help="by default, all of them")
    parser.add_argument("--output", type=Path, help="a folder that keeps the runs and their logs")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="with cuda, each rank needs a GPU")
    parser.add_argument("--turns", type=int, help="how often a time is measured (default: 5)")
    parser.add_argument("--minutes", type=float, help="for the parts that train for a given time")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, which only show that a part runs")
    arguments = parser.parse_args()
    names = arguments.parts or list(parts)
    turns = arguments.turns or (1 if arguments.quick else 5)
    for name in names:
        if name not in parts:
            parser.error(f"There is no part {name}. The parts are {', '.join(parts)}.")
        if arguments.output and (arguments.output / name).exists():
            parser.error(f"Remove {arguments.output / name} first: a resumed run would give wrong figures.")
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(arguments.output or scratch).absolute()
        output.mkdir(parents=True, exist_ok=True)
        logging.basicConfig(filename=output / "log", level=logging.INFO, format="%(message)s")
        for name in names:
            (output / name).mkdir()
            print(f"{name}:", flush=True)
            options = Options(output / name, arguments.device, turns, arguments.minutes, arguments.quick)
            for line in parts[name](options):
                print(f"  {line}", flush=True)


def spread(values: Sequence[float], form: str, unit: str = "") -> str:
    """Return the median and the range as text."""
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"


def memory(pid: int, field: str) -> int:
    """Return a field of Linux's /proc/PID/status in bytes, or 0 if the process has ended."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return 1024 * int(line.split()[1])
    return 0


class Job:
    """A command that runs in a folder, under horovodrun if it has several ranks. Leaving its context ends it."""

    def __init__(
        self, command: Sequence[object], folder: Path, ranks: int = 1, threads: int = 1, prefix: Sequence[str] = ()
    ) -> None:
        """`prefix` is a command that starts the launcher."""
        self.folder = folder
        if ranks > 1:
            command = [Path(sys.executable).with_name("horovodrun"), "--gloo", "-np", ranks, *command]
        command = [*prefix, *command]
        variables = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads), "PYTHONPATH": str(REPOSITORY)}
        with (folder / "log").open("w") as log:
            self._process = psutil.Popen(
                list(map(str, command)), cwd=folder, env=os.environ | variables, stdout=log, stderr=subprocess.STDOUT
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.wait()

    def send_signal(self, number: int) -> None:
        """Send a signal to all of the job's processes."""
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def output(self) -> str:
        return (self.folder / "log").read_text()

    def is_running(self) -> bool:
        """Return whether the job still runs. If it has failed, stop the benchmark with its output."""
        status = self._process.poll()
        if status:
            sys.exit(self.output())
        return status is None

    def finish(self, field: str = "VmHWM") -> int:
        """Wait for the end, and return the largest value of that `memory` field in any of the job's processes."""
        peak = 0
        with self:
            while self.is_running():
                processes = self._processes()
                for _ in range(10):  # a search for processes takes CPU time from them, so it is made seldom
                    for process in processes:
                        peak = max(peak, memory(process.pid, field))
                    time.sleep(0.1)
        return peak

    def _processes(self) -> list[psutil.Process]:
        try:
            return [*self._process.children(recursive=True), self._process]
        except psutil.NoSuchProcess:
            return []


def write_config(config: Config, folder: Path) -> None:
    """Make the folder, with a config.yaml whose run goes to the subfolder `run`."""
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(json.dumps(config | {"output": "run"}, default=str))


def start_training(config: Config, folder: Path, ranks: int = 1, threads: int = 1) -> Job:
    write_config(config, folder)
    return Job([sys.executable, "-m", "hvdtrain", "config.yaml"], folder, ranks, threads)


def records(run: Path, split: str) -> list[dict[str, Any]]:
    """Return that split's lines of the run's metrics.jsonl."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if record["split"] == split]


def after_each_update(callback: Callable[[], None]) -> AbstractContextManager[Any]:
    """A context in which hvdtrain's trainer calls `callback` whenever it has updated its weights."""
    from hvdtrain.training.optim.update import Update

    real_apply = Update.apply

    def apply(*arguments: Any) -> None:
        real_apply(*arguments)
        callback()

    return mock.patch.object(Update, "apply", apply)
