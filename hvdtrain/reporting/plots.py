"""The report's figures of a run's errors and speed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullFormatter

from hvdtrain.reporting.console import UNITS, thousandths
from hvdtrain.reporting.figures import Image, image, panels, style
from hvdtrain.training.timing import ACTIVITIES

Records = Sequence[dict[str, Any]]


@style()
def learning_curves(records: Records) -> Image:
    fields = {"loss": ("Loss", 1)}
    fields |= {f"{name}_rmse": (f"{name.capitalize()} RMSE ({unit})", 1000) for name, unit in UNITS.items()}
    fields = {field: how for field, how in fields.items() if field == "loss" or any(r.get(field) for r in records)}
    figure, all_axes = panels(len(fields))
    for axes, (field, (label, factor)) in zip(all_axes, fields.items(), strict=True):
        for split, look in (("train", "C0.-"), ("validation", "C1.-"), ("test", "k*")):
            if points := [(r["epoch"], factor * r[field]) for r in records if r["split"] == split and r.get(field)]:
                axes.semilogy(*zip(*points, strict=True), look, label=split, markersize=8 if split == "test" else 1.5)
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if axes.lines:
            low, high = axes.get_ylim()
            ticks = LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)) if high > 5 * low else MaxNLocator(5)
            axes.yaxis.set(
                major_locator=ticks, major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter()
            )
    if all_axes[0].lines:
        all_axes[0].legend()
    return image(figure)


@style()
def parity(details: dict[str, Any]) -> Image:
    shown = {name: np.array(pairs) for name, pairs in details["parity"].items() if pairs}
    figure, all_axes = panels(max(1, len(shown)), (3.2, 3.0))
    for axes, (name, pairs) in zip(all_axes, shown.items(), strict=False):
        unit, margin = UNITS[name].removeprefix("m"), 0.05 * np.ptp(pairs) or 1
        limits = pairs.min() - margin, pairs.max() + margin
        axes.plot(limits, limits, color="0.7", linewidth=0.8)
        axes.plot(*pairs.T, "C0.", markersize=4, markeredgewidth=0, alpha=0.6)
        axes.set(xlabel=f"Label ({unit})", ylabel=f"Prediction ({unit})", title=name.capitalize())
        axes.set(xlim=limits, ylim=limits, aspect="equal")
        axes.locator_params(nbins=3)
        axes.text(0.05, 0.93, f"RMSE {thousandths(details[f'{name}_rmse'])} {UNITS[name]}", transform=axes.transAxes)
    return image(figure)


@style()
def speed(train: Records) -> Image:
    figure, (throughput, shares, balance) = panels(3, (3.2, 2.6))
    epochs = [record["epoch"] for record in train]

    def series(name: str, factor: float = 100) -> list[float]:
        return [factor * record["timing"].get(name, np.nan) for record in train]

    throughput.plot(epochs, series("frames_per_second", 1), ".-", markersize=1.5)
    throughput.set(ylabel="Frames per second", ylim=(0, 1.1 * max(series("frames_per_second", 1)) or 1))
    shares.stackplot(epochs, *map(series, ACTIVITIES), labels=ACTIVITIES, alpha=0.7)
    shares.set(ylabel="Share of the time (%)", ylim=(0, 100))
    shares.legend(loc="lower center", ncols=2, frameon=True)
    for name in ("most_busy", "least_busy"):
        balance.plot(epochs, series(name), ".-", markersize=1.5, label=f"{name.replace('_', ' ')} rank")
    balance.set(ylabel="Time in the model (%)", ylim=(0, 100))
    balance.legend()
    for axes in (throughput, shares, balance):
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return image(figure)
