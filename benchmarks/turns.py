"""Programs that take turns, each in its own process, so that a change in the machine's load falls on all of them.

A program is a function of a config and of `tick`, which it calls once in each step. `tick` blocks between turns.
"""

import json
import os
import select
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import hvdtrain
from benchmarks.harness import Config, Job, Options, after_each_update, memory, spread, write_config

Tick = Callable[[], None]
_MOST_WARM_UP_STEPS = 5


def tick_after_updates(tick: Tick) -> None:
    """Make every step of a torch optimizer a step of the benchmark, for another package's trainer."""
    register_optimizer_step_post_hook(lambda *_: tick())


def train(config: Config, tick: Tick) -> None:
    """Run hvdtrain's trainer as it always runs, so that a step includes the preparation of its batch."""
    with after_each_update(tick):
        hvdtrain.train(config)


class Program(NamedTuple):
    config: Config
    function: Callable[[Config, Tick], None] = train
    ranks: int = 1
    python: Path | str = sys.executable


class Answer(NamedTuple):
    """What one rank reports of a turn. Memory is in bytes."""

    seconds: float  # of a step
    peak_memory: int
    idle_memory: int


class Timing(NamedTuple):
    seconds: np.ndarray  # of a step, in each turn
    peak_memory: int  # of the largest process
    added_memory: int  # the peak above an idle process

    def __str__(self) -> str:
        return spread(1e3 * self.seconds, ",.1f", " ms")


def speed_ratio(timing: Timing, baseline: Timing) -> str:
    return spread(baseline.seconds / timing.seconds, ".2f", "×")


def take_turns(contenders: Mapping[str, Sequence[Program]], steps: int, options: Options) -> dict[str, Timing]:
    """Time each contender in turns of that many steps. A contender's programs run at once, and their mean counts."""
    steps = options.size(steps, quick=1)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    timings = {}
    with ExitStack() as stack:
        workers = {}
        for name, programs in contenders.items():
            workers[name] = [_Worker(program, options.folder, stack) for program in programs]
            _take_turn(workers[name], min(steps, _MOST_WARM_UP_STEPS))
        for _ in range(options.turns):
            for name in contenders:
                answers = _take_turn(workers[name], steps)
                seconds[name].append(np.mean([answer.seconds for answer in answers]))
                peak = max(answer.peak_memory for answer in answers)
                added = max(answer.peak_memory - answer.idle_memory for answer in answers)
                timings[name] = Timing(np.array(seconds[name]), peak, added)
    return timings


class _Worker:
    """A running program. Named pipes reach every rank, which horovodrun's standard input does not."""

    def __init__(self, program: Program, parent: Path, stack: ExitStack) -> None:
        folder = Path(tempfile.mkdtemp(dir=parent), "job")
        write_config(program.config, folder)
        self._orders = [stack.enter_context(_pipe(folder / f"orders{rank}")) for rank in range(program.ranks)]
        self._answers = [stack.enter_context(_pipe(folder / f"answers{rank}")) for rank in range(program.ranks)]
        function = f"{program.function.__module__}:{program.function.__name__}"
        self._job = stack.enter_context(Job([program.python, "-m", __name__, function], folder, program.ranks))

    def order(self, steps: int) -> None:
        for pipe in self._orders:
            pipe.write(b"%d\n" % steps)

    def answers(self) -> list[Answer]:
        for pipe in self._answers:
            while not select.select([pipe], [], [], 1)[0]:
                if not self._job.is_running():
                    sys.exit(f"A program ended before its last turn:\n{self._job.output()}")
        return [Answer(*json.loads(pipe.readline())) for pipe in self._answers]


def _pipe(path: Path) -> BinaryIO:
    os.mkfifo(path)
    return path.open("r+b", buffering=0)  # both ends, so that opening never waits


def _take_turn(workers: Sequence[_Worker], steps: int) -> list[Answer]:
    for worker in workers:
        worker.order(steps)
    answers = []
    for worker in workers:
        answers += worker.answers()
    return answers


def _clock(idle_memory: int) -> Iterator[None]:
    """Let the ordered number of steps pass and answer, until the pipe closes, which ends the process."""
    rank = os.environ.get("HOROVOD_RANK", "0")
    with Path(f"orders{rank}").open() as orders, Path(f"answers{rank}").open("w", buffering=1) as answers:
        for steps in map(int, orders):
            yield  # untimed: the others' turns have emptied the caches
            started = finished_time()
            for _ in range(steps):
                yield
            answer = Answer((finished_time() - started) / steps, memory(os.getpid(), "VmHWM"), idle_memory)
            print(json.dumps(answer), file=answers)
    os._exit(0)


def finished_time() -> float:
    """Return the time in seconds, once any GPU has done its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _serve(function_name: str) -> None:
    function = resolve_name(function_name)
    # Imports belong to an idle process: the trainer's, and torch's compiler, which the first optimizer loads.
    resolve_name("hvdtrain:train")
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    clock = _clock(idle_memory=memory(os.getpid(), "VmRSS"))
    function(json.loads(Path("config.yaml").read_text()), clock.__next__)


if __name__ == "__main__":
    _serve(sys.argv[1])
