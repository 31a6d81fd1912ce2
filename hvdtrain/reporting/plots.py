"""The report's figures of a run's errors and speed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import FormatStrFormatter, Locator, LogLocator, MaxNLocator, NullFormatter

from hvdtrain.reporting.console import UNITS, thousandths
from hvdtrain.reporting.figures import Image, image, panels, style
from hvdtrain.training.timing import ACTIVITIES

Records = Sequence[dict[str, Any]]

_SPLIT_STYLES = {"train": ("C0.-", 1.5), "validation": ("C1.-", 1.5), "test": ("k*", 8)}  # and the markers' size


@style()
def learning_curves(records: Records) -> Image:
    """Plot the loss, and each RMSE that some record has, against the epoch."""
    curves = [("loss", "Loss", 1)]  # each one's field in the records, its axis label and its factor
    for name, unit in UNITS.items():
        if any(record.get(f"{name}_rmse") for record in records):
            curves.append((f"{name}_rmse", f"{name.capitalize()} RMSE ({unit})", 1000))
    figure, all_axes = panels(len(curves))
    for axes, (field, label, factor) in zip(all_axes, curves, strict=True):
        for split, (line_style, marker_size) in _SPLIT_STYLES.items():
            shown = [record for record in records if record["split"] == split and record.get(field)]
            if shown:
                epochs = [record["epoch"] for record in shown]
                values = [factor * record[field] for record in shown]
                axes.semilogy(epochs, values, line_style, label=split, markersize=marker_size)
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if axes.lines:
            axes.yaxis.set_major_locator(_logarithmic_ticks(*axes.get_ylim()))
            axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
            axes.yaxis.set_minor_formatter(NullFormatter())
    if all_axes[0].lines:
        all_axes[0].legend()
    return image(figure)


def _logarithmic_ticks(low: float, high: float) -> Locator:
    """Return ticks that give a logarithmic axis a few numbers, whatever its range."""
    if high > 100 * low:
        return LogLocator(subs=(1,))
    if high > 5 * low:
        return LogLocator(subs=(1, 2, 5))
    return MaxNLocator(5)


@style()
def parity(details: dict[str, Any]) -> Image:
    """Plot the predictions against the labels, in a panel for each quantity."""
    shown = {name: np.array(pairs) for name, pairs in details["parity"].items() if pairs}
    figure, all_axes = panels(max(1, len(shown)), (3.2, 3.0))
    for axes, (name, pairs) in zip(all_axes, shown.items(), strict=False):
        unit = UNITS[name].removeprefix("m")
        margin = 0.05 * np.ptp(pairs) or 1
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
    """Plot the throughput, the shares of the time and the ranks' balance, from the training records."""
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
