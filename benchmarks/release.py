"""Measures today's code beside the release, which it takes from git, and writes release.md. Needs Linux.

HVDTRAIN_DATA=FOLDER python -m benchmarks.release OUTPUT [--parts mptrj 3bpa ...]

Results are kept in OUTPUT/release.json, so parts can be run one at a time. Every process has one thread.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
from ase.build import bulk

from benchmarks import flops
from benchmarks.common import AS_NEQUIP, REPOSITORY, data_file
from benchmarks.epochs import model_m
from benchmarks.release_turns import Job, take_turns

RELEASE = "2c37c6e"
OLD, NEW, OLD_FORM = "release", "today", "today, with the release's form of M"
RANKS, APART = "two ranks", "two independent processes"
STEPS = {"mptrj": 16, "3bpa": 32, "ranks-mptrj": 32, "ranks-acac": 80, "md": 6, "peak": 16}  # in a turn
TITLES = {
    "mptrj": "Step of M on mptrj with stress, batch 8",
    "3bpa": "Step of M on 3BPA, batch 5",
    "ranks-mptrj": "Step of M on mptrj, global batch 16",
    "ranks-acac": "Step of M on acetylacetone with SOAP, global batch 10",
    "md": "MD step of M, 1,000 silicon atoms",
}


def check_out_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE, "hvdtrain"], cwd=REPOSITORY, stdout=subprocess.PIPE)
    if archive.returncode:
        raise SystemExit(f"The release {RELEASE} is not in this clone. Run `git fetch --unshallow`.")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def training(data: str, batch_size: int, **form: Any) -> dict[str, Any]:
    """Without `form`, each version builds its own default form of M. The run never reaches its end."""
    return model_m(data, batch_size, 10_000, "cpu", **form)


def silicon(folder: Path) -> dict[str, Any]:
    """A few steps on rattled cells with weak springs give a model whose forces are small."""
    frames, random = [bulk("Si", cubic=True) for _ in range(8)], np.random.RandomState(0)
    for atoms in frames:
        shifts = random.normal(0, 0.05, (len(atoms), 3))
        atoms.positions += shifts
        atoms.info["energy"], atoms.arrays["forces"] = np.square(shifts).sum() / 2, -shifts
    ase.io.write(folder / "silicon.xyz", frames)
    return model_m(folder / "silicon.xyz", 4, 5, "cpu")


def contenders(part: str, scratch: Path) -> dict[str, list[Job]]:
    if part.startswith("ranks"):
        data, batch_size, optimizer = ("mptrj", 16, {}) if part == "ranks-mptrj" else ("acac", 10, {"name": "soap"})
        whole, half = training(data, batch_size), training(data, batch_size // 2)
        for config in (whole, half):
            config["optimizer"] |= optimizer
        return {APART: [Job(REPOSITORY, half | {"seed": seed}) for seed in (1, 2)], RANKS: [Job(REPOSITORY, whole, 2)]}
    if part == "md":
        config = silicon(scratch)
        return {OLD: [Job(scratch, config, task="md")], NEW: [Job(REPOSITORY, config, task="md")]}
    batch_size = {"mptrj": 8, "3bpa": 5}[part]
    return {
        OLD: [Job(scratch, training(part, batch_size))],
        NEW: [Job(REPOSITORY, training(part, batch_size))],
        OLD_FORM: [Job(REPOSITORY, training(part, batch_size, **AS_NEQUIP))],
    }


def measure(part: str, scratch: Path, steps: int, turns: int) -> dict[str, Any]:
    if part != "peak":
        return take_turns(contenders(part, scratch), steps, turns)
    frames = ase.io.read(data_file("mptrj"), ":")
    seconds = take_turns({NEW: contenders("mptrj", scratch)[NEW]}, steps, turns)[NEW]["seconds"]
    counts = flops.step_flops(frames, batch_size=8)
    return {"seconds": seconds, "peak": flops.peak_flops(), **counts}


def spread(values: Sequence[float], form: str, unit: str = "") -> str:
    return f"{statistics.median(values):{form}}{unit} ({min(values):{form}} to {max(values):{form}})"


def report(results: dict[str, Any]) -> Iterator[str]:
    yield "| Measure | Baseline | Compared with it | Ratio |\n|---|---|---|---|"
    for part in (part for part in TITLES if part in results):
        (baseline, first), *others = results[part].items()
        for name, other in others:
            ratios = np.divide(first["seconds"], other["seconds"])  # within a turn, both see the same batches and load
            before, after = (spread(1e3 * np.array(side["seconds"]), ".1f", " ms") for side in (first, other))
            ratio = spread(ratios, ".0%") if name == RANKS else spread(ratios, ".2f", "×")
            yield f"| {TITLES[part]} | {baseline}: {before} | {name}: {after} | {ratio} |"
        for name, other in others if part == "mptrj" else ():
            before, after = (side["memory"][-1] / 1e6 for side in (first, other))
            cells = f"{baseline}: {before:.0f} MB | {name}: {after:.0f} MB | {after / before:.0%}"
            yield f"| Its peak memory above an idle process | {cells} |"
    yield "\nTimes are medians over the turns, with their range. Unless a cell says otherwise, M has its default form."
    if peak := results.get("peak"):
        rates = np.reciprocal(peak["seconds"]) / peak["peak"]
        yield (
            f"\nA step of M on mptrj reaches {spread(rates * (peak['dense'] + peak['generated']), '.0%')} of the "
            f"matrix-multiply peak of {peak['peak'] / 1e9:.0f} GFLOP/s. Its dense products alone are "
            f"{spread(rates * peak['dense'], '.0%')}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--parts", nargs="*", choices=STEPS, default=list(STEPS))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--steps", type=int, help="in a turn; by default each part has its own number")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    saved = arguments.output / "release.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    with tempfile.TemporaryDirectory() as name:
        scratch = check_out_release(Path(name))
        for part in arguments.parts:
            results[part] = measure(part, scratch, arguments.steps or STEPS[part], arguments.turns)
            saved.write_text(json.dumps(results, indent=2))
    table = "\n".join(report(results)) + "\n"
    (arguments.output / "release.md").write_text(table)
    print(table)


if __name__ == "__main__":
    main()
