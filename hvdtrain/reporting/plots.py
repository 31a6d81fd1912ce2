"""The report's figures, as PNG images."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from hvdtrain.reporting.console import UNITS
from hvdtrain.training.timing import ACTIVITIES

Records = Sequence[dict[str, Any]]


def learning_curves(records: Records) -> bytes:
    fields = {"loss": ("loss", 1)} | {f"{name}_rmse": (f"{name} RMSE ({unit})", 1000) for name, unit in UNITS.items()}
    fields = {field: how for field, how in fields.items() if field == "loss" or any(r.get(field) for r in records)}
    figure, panels = _panels(len(fields))
    for axes, (field, (title, factor)) in zip(panels, fields.items(), strict=True):
        for split, style in (("train", ".-"), ("validation", ".-"), ("test", "k*")):
            if points := [(r["epoch"], factor * r[field]) for r in records if r["split"] == split and r.get(field)]:
                axes.semilogy(*zip(*points, strict=True), style, label=split, markersize=9 if split == "test" else 2)
        axes.set(title=title, xlabel="epoch")
        if field != "loss":
            axes.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
    if panels[0].lines:
        panels[0].legend()
    return _png(figure)


def parity(points: dict[str, list[list[float]]]) -> bytes:
    shown = {name: np.array(pairs) for name, pairs in points.items() if pairs}
    figure, panels = _panels(max(1, len(shown)))
    for axes, (name, pairs) in zip(panels, shown.items(), strict=False):
        axes.axline((pairs[0, 0], pairs[0, 0]), slope=1, color="0.7", linewidth=1)
        axes.plot(*pairs.T, ".", markersize=4, alpha=0.5)
        axes.set(title=f"{name} ({UNITS[name].removeprefix('m')})", xlabel="label", ylabel="prediction")
        axes.locator_params(nbins=4)
        axes.ticklabel_format(useOffset=False)  # total energies are large, and an offset is easily misread
    return _png(figure)


def speed(train: Records) -> bytes:
    figure, (throughput, shares, balance) = _panels(3)
    epochs = [record["epoch"] for record in train]

    def series(name: str, factor: float = 100) -> list[float]:
        return [factor * record["timing"].get(name, np.nan) for record in train]

    throughput.plot(epochs, series("frames_per_second", 1), ".-", markersize=2)
    throughput.set(title="frames per second", xlabel="epoch", ylim=(0, 1.1 * max(series("frames_per_second", 1)) or 1))
    shares.stackplot(epochs, *map(series, ACTIVITIES), labels=ACTIVITIES)
    shares.set(title="share of the time (%)", xlabel="epoch", ylim=(0, 100))
    shares.legend(loc="lower center", ncols=2)
    for name in ("most_busy", "least_busy"):
        balance.plot(epochs, series(name), ".-", markersize=2, label=f"{name.replace('_', ' ')} rank")
    balance.set(title="time in the model (%)", xlabel="epoch", ylim=(0, 100))
    balance.legend()
    return _png(figure)


def _panels(count: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(3.6 * count, 3), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False)[0]


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=120)
    return buffer.getvalue()
