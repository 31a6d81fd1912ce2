"""Runs hvdtrain and its peers in turn, and writes table.md and plot.png. Run `make peers` first.

HVDTRAIN_DATA=FOLDER python -m benchmarks.compare OUTPUT [--device cuda] [--parts step compiled ...]

Results are kept in OUTPUT/results.json, so parts can be run one at a time.
"""

import argparse
import importlib.util
import json
import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import epochs, step_time
from benchmarks.common import AS_NEQUIP, MODELS

FRAMES_PER_RANK = 8
FORMS = {step_time.OURS: "nequip's form", step_time.DEFAULT_FORM: "default form"}


def steps(names: list[str], device: str) -> dict[str, Any]:
    return {model: step_time.median_step_seconds(model, [*FORMS, *names], device) for model in MODELS}


def measure_step(device: str) -> dict[str, Any]:
    difference = max(step_time.largest_difference(model, device) for model in MODELS)
    if not difference < 1e-6:
        raise SystemExit(f"The two packages differ by {difference:.1e}, so their times cannot be compared.")
    names = [step_time.EAGER, step_time.SAME_ALLOCATOR]
    if device == "cuda":
        names[1:] = [step_time.OPEN_EQUIVARIANCE] if importlib.util.find_spec("openequivariance") else []
    return {"difference": difference, "seconds": steps(names, device)}


def measure_scaling(device: str) -> dict[str, list[float]]:
    config = epochs.model_m("mptrj", 2 * FRAMES_PER_RANK, 1, device)
    turns = [[epochs.hvdtrain_epoch(ranks, config).seconds for ranks in (1, 2)] for _ in range(3)]
    return {"one": [one for one, _ in turns], "two": [two for _, two in turns]}


PARTS = {
    "step": measure_step,
    "compiled": lambda device: steps([step_time.COMPILED], device),
    "epoch": lambda device: {
        "ours": epochs.hvdtrain_epoch(2, epochs.model_m("mptrj", 8, 1, device, **AS_NEQUIP))._asdict(),
        "nequip": epochs.nequip_epoch(2, 8, device)._asdict(),
    },
    "scaling": measure_scaling,
    "overhead": lambda device: epochs.hvdtrain_epoch(2, epochs.model_m("3bpa", 10, 6, device)).timing,
}


def comparisons(results: dict[str, Any]) -> Iterator[tuple[str, float, float, str]]:
    """What is compared, hvdtrain's figure, the other's, and their unit."""
    for by_model in (results.get("step", {}).get("seconds", {}), results.get("compiled", {})):
        for model, seconds in by_model.items():
            for (ours, form), name in product(FORMS.items(), [name for name in seconds if name not in FORMS]):
                yield f"Step of {model} ({form}), against {name}", 1e3 * seconds[ours], 1e3 * seconds[name], "ms"
    if epoch := results.get("epoch"):
        ours, theirs = epoch["ours"], epoch["nequip"]
        yield "Epoch of M (nequip's form) on mptrj, 2 ranks each", ours["seconds"], theirs["seconds"], "s"
        yield "Peak memory of a rank in that epoch", ours["memory"] / 1e6, theirs["memory"] / 1e6, "MB"
    if scaling := results.get("scaling"):
        two, one = (statistics.median(scaling[ranks]) for ranks in ("two", "one"))
        yield "Epoch of M (default form) on mptrj, 2 ranks, against 1", two, one, "s"


def report(results: dict[str, Any]) -> Iterator[str]:
    yield "| Measure | hvdtrain | Other | Ratio |\n|---|--:|--:|--:|"
    for name, ours, theirs, unit in comparisons(results):
        yield f"| {name} | {ours:,.1f} {unit} | {theirs:,.1f} {unit} | {theirs / ours:.2f}× |"
    if step := results.get("step"):
        yield (
            f"\nIn nequip's form, energies and forces differ from nequip's by at most {step['difference']:.0e} in "
            "float64. The default form has a radial spline and a smaller self-connection, and is another function."
        )
    if shares := results.get("overhead"):
        parts = ", ".join(f"{name} {shares[name]:.1%}" for name in ("data", "waiting", "update"))
        yield f"\nOutside forward and backward, default M on 3BPA, 2 ranks: {1 - shares['compute']:.1%} ({parts})."


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    bars = figure.subplots()
    rows = list(comparisons(results))[::-1]
    bars.bar_label(bars.barh([row[0] for row in rows], [row[2] / row[1] for row in rows]), fmt="%.1f×", padding=2)
    bars.set(xlabel="other over hvdtrain (more is better)", xmargin=0.15)
    bars.tick_params(axis="y", labelsize=8)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="with cuda, two ranks need two GPUs")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    saved = arguments.output / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for part in arguments.parts:
        results[part] = PARTS[part](arguments.device)
        saved.write_text(json.dumps(results, indent=2))
    table = "\n".join(report(results)) + "\n"
    (arguments.output / "table.md").write_text(table)
    plot(results, arguments.output / "plot.png")
    print(table)


if __name__ == "__main__":
    main()
