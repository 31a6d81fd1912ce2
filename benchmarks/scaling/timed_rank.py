"""Trains config.yaml, and writes each epoch's times to rank-N.json. An epoch includes validation and its files."""

import json
import os
import time
from pathlib import Path
from typing import Any
from unittest import mock

import hvdtrain
from hvdtrain.distributed.direct import Direct
from hvdtrain.training.loop import Loop


class Clocks:
    """The process's CPU time and the wall time of each epoch, and the work that came before each collective."""

    def __init__(self) -> None:
        self.epochs: list[dict[str, Any]] = []
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._cpu, self._wall = time.process_time(), time.perf_counter()
        self._stretch_start = self._cpu
        self._stretches: list[tuple[float, str, int]] = []

    def end_epoch(self) -> None:
        times = {"cpu": time.process_time() - self._cpu, "wall": time.perf_counter() - self._wall}
        self.epochs.append(times | {"stretches": self._stretches, "rest": time.process_time() - self._stretch_start})
        self._begin_epoch()

    def timed(self, collective: str) -> Any:
        real = getattr(Direct, collective)

        def call(direct: Direct, values: Any, *arguments: Any) -> None:
            self._stretches.append((time.process_time() - self._stretch_start, collective, values.nbytes))
            real(direct, values, *arguments)
            self._stretch_start = time.process_time()

        return call


def main() -> None:
    # Ranks that share a core would interrupt each other more often, and so evict each other's caches.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    clocks = Clocks()
    real_end = Loop._end_epoch

    def end_epoch(loop: Loop) -> None:
        real_end(loop)
        clocks.end_epoch()

    collectives = {name: clocks.timed(name) for name in ("sum", "fill_in")}
    with mock.patch.object(Loop, "_end_epoch", end_epoch), mock.patch.multiple(Direct, **collectives):
        hvdtrain.train("config.yaml")
    Path(f"rank-{os.environ.get('HOROVOD_RANK', 0)}.json").write_text(json.dumps(clocks.epochs))


if __name__ == "__main__":
    main()
