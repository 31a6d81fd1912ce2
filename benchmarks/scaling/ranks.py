"""The speed-up on more ranks than the machine has cores.

Real ranks share the cores, and each counts its CPU time, which leaves out only the time that it waits. A model then
gives the wall time with a core for each rank: between two collectives, all ranks wait for the slowest, and each
collective costs what was measured on two ranks. Real runs on two ranks check that model.
"""

import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import Job, Options, spread, write_config
from benchmarks.inputs import nbmotaw
from benchmarks.scaling.collectives import Link, measure_link

Epochs = list[list[dict[str, Any]]]  # by epoch and rank, as timed_rank.py writes them

_SHAPING = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 128k latency 100ms"
_LINKS = {
    "the loopback interface": (),
    "a link of 1 Gbit/s": ("unshare", "--map-root-user", "--net", "sh", "-c", f'{_SHAPING} && exec "$@"', "-"),
}
_LARGE_BATCH = 2400


def many_ranks(options: Options) -> Iterator[str]:
    """NbMoTaW on 2 to 32 ranks: the busiest rank's CPU time, and the projected wall time. It draws scaling.png."""
    links = {}
    for number, (name, prefix) in enumerate(_LINKS.items()):
        link = links[name] = measure_link(options.folder / f"link-{number}", options, prefix)
        yield f"A round on {name}: {1e3 * link.latency:.2f} ms, and {1e-6 / link.seconds_per_byte:,.0f} MB/s"

    # The two run side by side, so that they share the machine as ranks do.
    with _start("auto", 1, options) as first, _start(_LARGE_BATCH, 1, options) as second:
        alone = {"auto": _busiest(_epochs(first)), _LARGE_BATCH: _busiest(_epochs(second))}
    for batch, seconds in alone.items():
        yield f"One process, batch {batch}: {spread(seconds, '.2f', ' s')} an epoch"

    curves: dict[str, dict[int, np.ndarray]] = {}
    counts = options.size((2, 4, 8, 16, 32), quick=(2,))
    for batch, ranks in [*(("auto", count) for count in counts), (_LARGE_BATCH, counts[-1])]:
        epochs = _epochs(_start(batch, ranks, options))
        seconds = {"Measured: the busiest rank's CPU time": _busiest(epochs)}
        seconds |= {f"Projected: wall time on {name}": _projected(epochs, link) for name, link in links.items()}
        yield f"{ranks} ranks, batch {batch}:"
        for title, by_epoch in seconds.items():
            speed_ups = statistics.median(alone[batch]) / by_epoch
            yield f"  {title}: {spread(speed_ups, '.2f', '×')}"
            if batch == "auto":
                curves.setdefault(title, {})[ranks] = speed_ups
        if (batch, ranks) == ("auto", 2):
            yield from _check_model(epochs, links, options)
    _plot(curves, options.folder / "scaling.png")


def _check_model(on_loopback: Epochs, links: dict[str, Link], options: Options) -> Iterator[str]:
    for name, prefix in _LINKS.items():
        epochs = _epochs(_start("auto", 2, options, prefix)) if prefix else on_loopback
        wall = np.array([by_rank[0]["wall"] for by_rank in epochs])
        ratio = spread(_projected(epochs, links[name]) / wall, ".3f")
        yield f"  On {name}, an epoch really took {spread(wall, '.2f', ' s')}, and the model gives {ratio} of that"


def _start(batch: int | str, ranks: int, options: Options, prefix: Sequence[str] = ()) -> Job:
    folder = options.folder / f"batch-{batch}-ranks-{ranks}{'-shaped' if prefix else ''}"
    training = {"batch_size": batch, "epochs": options.turns + 1}
    write_config({"device": "cpu", "data": {"train": nbmotaw(options)}, "training": training}, folder)
    return Job([sys.executable, "-m", "benchmarks.scaling.timed_rank"], folder, ranks, prefix=prefix)


def _epochs(job: Job) -> Epochs:
    """Wait for a job, and return its epochs after the first, which warms up."""
    job.finish()
    by_rank = [json.loads(path.read_text())[1:] for path in sorted(job.folder.glob("rank-*.json"))]
    return [list(epoch) for epoch in zip(*by_rank, strict=True)]


def _busiest(epochs: Epochs) -> np.ndarray:
    return np.array([max(rank["cpu"] for rank in by_rank) for by_rank in epochs])


def _projected(epochs: Epochs, link: Link) -> np.ndarray:
    totals = []
    for by_rank in epochs:
        total = max(rank["rest"] for rank in by_rank)
        for stretches in zip(*(rank["stretches"] for rank in by_rank), strict=True):
            _, collective, size = stretches[0]
            total += max(seconds for seconds, _, _ in stretches) + link.seconds(collective, size, len(by_rank))
        totals.append(total)
    return np.array(totals)


def _plot(curves: dict[str, dict[int, np.ndarray]], path: Path) -> None:
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    counts = [1, *next(iter(curves.values()))]
    axes.plot(counts, counts, color="0.7", linewidth=1, label="Ideal")
    for title, by_count in curves.items():
        speed_ups = [np.ones(1), *by_count.values()]
        medians = np.array([np.median(values) for values in speed_ups])
        ranges = [medians - [min(values) for values in speed_ups], [max(values) for values in speed_ups] - medians]
        axes.errorbar(counts, medians, ranges, fmt="o-" if title.startswith("Measured") else ".--", label=title)
    axes.set(xlabel="Ranks", ylabel="Speed-up over one process", xticks=counts, title="NbMoTaW with a two-line config")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
