"""How the report shows its trials of a model, which answer "Can I run MD with this model?".

`deploy.probes` runs the trials, and `evaluation.md_faults` judges them.
"""

import logging
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np
from matplotlib.ticker import FormatStrFormatter

from hvdtrain.evaluation.md_faults import Curve, Probes, Trajectory
from hvdtrain.reporting import markup
from hvdtrain.reporting.figures import Image, image, panels, style
from hvdtrain.runtime.text import counted

log = logging.getLogger(__name__)

_CURE = (
    "Train for longer, or label frames like these and train on them too; `hvdtrain select` picks such frames. "
    "If the model has no repulsive core, training anew with model.repulsive_core: true closes its holes at short "
    "distances."
)
_AXIS = "The energy axis is linear within ±1 and logarithmic beyond."


def caveats_box(caveats: Sequence[str], probes: Probes | str) -> str:
    """Return the box for the very top of the page, with the model's caveats and its unbound dimers, and log them."""
    items = list(caveats)
    unbound = probes.unbound_dimers() if isinstance(probes, Probes) else []
    if unbound:
        items.append(
            f"These dimers are unbound in the model: {', '.join(unbound)}. Do not use it where atoms evaporate or "
            "molecules come apart."
        )
    if not items:
        return ""
    for item in items:
        log.warning("%s", item)
    return markup.box("caution", "Caveats.", "They hold however small the errors below are.", items)


def verdict(probes: Probes | str, has_caveats: bool) -> str:
    """Return the box that sums up the trials, and log their faults. A text for `probes` says why there are none."""
    if isinstance(probes, str):
        log.warning("The model was not tried in MD. %s", probes)
        return markup.box("", "The model was not tried in MD.", probes)
    faults = probes.faults()
    if faults:
        for fault in faults:
            log.warning("%s", fault)
        return markup.box("bad", "Do not trust this model in hot MD.", _CURE, faults)
    tried = counted(len(probes.dimers), "dimer")
    if not probes.compressions:
        return markup.box(
            "",
            "The model was not tried in MD.",
            f"The energy of {tried} rises as the atoms close in, but the run folder has no frame to start from. If an "
            "earlier release made it, give its training command again, which adds them.",
        )
    tried += f" and {counted(len(probes.compressions), 'compressed frame')} repel as they should"
    runs = probes.trajectories
    if not runs:
        return markup.box("", "The model was not tried in MD.", f"The trials of {tried}.")
    shortest = min(run.duration for run in runs)
    largest_drift = max(run.drift for run in runs)
    outcome = (
        f"{tried}. MD from {runs[0].temperature:g} K stayed stable for at least {shortest:g} fs, "
        f"and kept its energy within {1000 * largest_drift:.2g} meV/atom. Such short trials cannot "
        "show that a long run is stable, or that it is accurate."
    )
    if has_caveats or probes.unbound_dimers():
        return markup.box("", "Within the caveats above, these trials found nothing against MD.", outcome)
    return markup.box("good", "These trials found nothing against MD.", outcome)


def sections(probes: Probes) -> Iterator[str]:
    """Yield the HTML of a section for each sort of trial that was made."""
    if probes.trajectories:
        yield markup.heading("Hot MD")
        yield markup.figure(
            _trajectories(probes.trajectories),
            "MD at constant energy. It starts from validation frames, if there are any, with random velocities. (a) "
            "The total energy, which should stay level. (b) The closest approach, as a fraction of the shortest "
            "training distance between the same two elements. Below 1, the model extrapolates.",
        )
        head = ["Start", "atoms", "time\nfs", "largest drift\nmeV/atom", "closest approach\nÅ", "outcome"]
        yield markup.table(head, [_row(run) for run in probes.trajectories])
    if probes.compressions:
        yield markup.heading("Compression")
        yield markup.figure(
            _curves(probes.compressions, "Factor on all lengths", "Energy (eV/atom)", (3.7, 2.8)),
            "Frames that are scaled uniformly. In the shaded range, no two atoms are closer, and no atom is more "
            f"crowded, than in some training frame. To its left, the energy should only rise. {_AXIS}",
        )
    yield markup.heading("Dimers")
    selection = ""
    if probes.pair_count > len(probes.dimers):
        selection = f" These are the commonest of {probes.pair_count:,} pairs."
    yield markup.figure(
        _curves(probes.dimers, "Distance (Å)", "Energy (eV)", (2.8, 2.3)),
        "Two atoms alone, relative to their energy apart. The training frames have these two elements at the shaded "
        f"distances. Unless they include dimers, only the wall on the left is meaningful.{selection} {_AXIS}",
    )


def _row(run: Trajectory) -> list[object]:
    _, distance, pair = min(run.approaches, key=lambda approach: approach[0], default=(0, 0, ""))
    closest = f"{pair} {distance:.2f}" if pair else None
    return [run.name, run.atoms, f"{run.duration:g}", f"{1000 * run.drift:.2f}", closest, run.failure or "stable"]


def _short(name: str) -> str:
    return PurePath(name).name[-36:]


@style()
def _curves(curves: Sequence[Curve], x_label: str, y_label: str, size: tuple[float, float]) -> Image:
    """Plot each energy curve in a panel of its own, and shade the range that the training frames cover."""
    figure, all_axes = panels(len(curves), size)
    for axes, curve in zip(all_axes, curves, strict=True):
        if curve.covered:
            axes.axvspan(*curve.covered, color="C2", alpha=0.15, linewidth=0)
        axes.axhline(0, color="0.7", linewidth=0.8)
        axes.plot(curve.x, curve.energies)
        axes.set_yscale("symlog", linthresh=1)
        axes.set(title=_short(curve.name), xlabel=x_label, ylabel=y_label, xlim=curve.x[[0, -1]])
        axes.set_ylim(bottom=min(-1, 1.5 * np.nanmin(curve.energies, initial=0)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    return image(figure)


@style()
def _trajectories(runs: Sequence[Trajectory]) -> Image:
    """Plot the total energy and the closest approach of each MD run against time."""
    figure, (energy, approach) = panels(2, (4.6, 2.9))
    for run in runs:
        times = run.femtoseconds * np.arange(len(run.totals))
        energy.plot(times, 1000 * np.subtract(run.totals, run.totals[:1]), linewidth=1, label=_short(run.name))
        approach.plot(times, [ratio for ratio, *_ in run.approaches], linewidth=1)
    approach.axhline(1, color="0.5", linewidth=0.8, linestyle="--")
    energy.set(xlabel="Time (fs)", ylabel="Change of the total\nenergy (meV/atom)")
    approach.set(xlabel="Time (fs)", ylabel="Closest approach /\nshortest in training")
    figure.legend(loc="outside lower center", ncols=3)
    return image(figure)
