"""Compares how today's code and the release learn, on two cores.

HVDTRAIN_DATA=FOLDER python -m benchmarks.learning OUTPUT [--parts release-time acac mptrj]

`benchmarks.accuracy` gives today's errors after a given time, to set beside the release's.
"""

import argparse
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from benchmarks.common import AS_NEQUIP, REPOSITORY, data_file
from benchmarks.epochs import model_m, run_config
from benchmarks.release import RELEASE, check_out_release

SEEDS = (1, 2, 3)
FORMS = {"release's form": AS_NEQUIP, "default form": {}}
BATCH_AND_EPOCHS = {"acac": (10, 10), "mptrj": (8, 3)}


def release_time(folder: Path, epochs: int) -> Iterator[str]:
    """The release's own molecule.yaml, on two threads, which suit it better than two ranks."""
    config = yaml.safe_load(
        subprocess.check_output(["git", "show", f"{RELEASE}:configs/molecule.yaml"], cwd=REPOSITORY)
    )
    whole, config["training"]["epochs"] = config["training"]["epochs"], epochs
    config["data"] |= {"train": str(data_file("acac")), "test": []}
    seconds: Counter[int] = Counter()
    records, _ = run_config(config, check_out_release(folder), threads=2)
    for line in records:
        seconds[line["epoch"]] += line["seconds"]
    median = statistics.median(seconds.values())
    yield f"The median of {epochs} epochs takes {median:.1f} s, so all {whole} take {whole * median / 60:.1f} minutes."


def equal_steps(data: str, folder: Path) -> Iterator[str]:
    """The two forms of M see the same batches and validation frames for each seed."""

    def last_errors(job: tuple[str, int]) -> dict[str, Any]:
        config = model_m(data, *BATCH_AND_EPOCHS[data], "cpu", **FORMS[job[0]]) | {"seed": job[1]}
        config["data"]["validation"] = 0.2
        records, _ = run_config(config, folder / f"{job[0]} {job[1]}")
        return records[-1]

    jobs = [(form, seed) for form in FORMS for seed in SEEDS]
    with ThreadPoolExecutor(2) as pool:
        errors = dict(zip(jobs, pool.map(last_errors, jobs), strict=True))
    for key in (key for key, value in errors[jobs[0]].items() if key.endswith("_rmse") and value is not None):
        for form in FORMS:
            values = [1e3 * errors[form, seed][key] for seed in SEEDS]
            each = ", ".join(f"{value:.2f}" for value in values)
            yield f"{data}, 1000 × {key}, {form}: mean {statistics.mean(values):.2f} of {each}"


def main() -> None:
    parts = ["release-time", *BATCH_AND_EPOCHS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--release-epochs", type=int, default=5, help="how many of the release's epochs are timed")
    arguments = parser.parse_args()
    for part in arguments.parts:
        folder = arguments.output.absolute() / part
        if folder.exists():
            sys.exit(f"Remove {folder} first: a finished run would not be repeated.")
        folder.mkdir(parents=True)
        lines = release_time(folder, arguments.release_epochs) if part == "release-time" else equal_steps(part, folder)
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
