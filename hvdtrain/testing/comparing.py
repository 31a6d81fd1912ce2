"""Running a user's script alone and on real ranks, and finding the first number that differs."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np

from hvdtrain.testing.recording import FOLDER_VARIABLE, read_records

_SHOWN_OUTPUT = 4000  # characters


def compare_ranks(
    script: str | os.PathLike[str],
    arguments: Sequence[object] = (),
    ranks: int | Sequence[int] = 2,
    restart: Sequence[object] | None = None,
    tolerance: float = 1e-9,
    python: str | os.PathLike[str] = sys.executable,
) -> float:
    """Run a script alone and on each number of `ranks`, and raise AssertionError for the first value that differs.

    The values are the weights after each step of any torch optimizer, and all that the script gives to `record`. They
    may differ by `tolerance`, or by that share of a tensor's largest entry if it is above 1. The largest difference is
    returned. Each run has an empty working folder. With `restart`, the script then runs in that folder again, with
    those arguments and one rank fewer, or on three ranks after two.
    """
    largest = 0.0
    with tempfile.TemporaryDirectory(prefix="hvdtrain-") as scratch:
        command = [str(python), "-m", "hvdtrain.testing", str(Path(script).absolute())]
        legs = [arguments] if restart is None else [arguments, restart]
        alone = Path(scratch, "alone")
        expected = [_run([*command, *leg], 1, alone, number)[0] for number, leg in enumerate(legs)]
        for job, first_count in enumerate([ranks] if isinstance(ranks, int) else ranks):
            counts = [first_count, 3 if first_count <= 2 else first_count - 1]
            for number, leg in enumerate(legs):
                by_rank = _run([*command, *leg], counts[number], Path(scratch, f"job-{job}"), number)
                for rank, records in enumerate(by_rank):
                    where = f"rank {rank} of {counts[number]}" + (", after the restart" if number else "")
                    largest = max(largest, _largest_difference(records, expected[number], where, tolerance))
    return largest


def _run(command: Sequence[object], ranks: int, folder: Path, leg: int) -> list[Path]:
    """Run the command in a subfolder, and return the folder of each rank's records."""
    records = folder / f"records-{leg}"
    (folder / "work").mkdir(parents=True, exist_ok=True)
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", ranks] if ranks > 1 else []
    result = subprocess.run(
        list(map(str, [*launcher, *command])),
        cwd=folder / "work",
        env=os.environ | {FOLDER_VARIABLE: str(records)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        where = f"on {ranks} ranks" if ranks > 1 else "alone"
        output = result.stdout.partition("Terminating remaining workers")[0]  # horovodrun's own traceback follows
        raise AssertionError(f"The script failed {where}. Its output ends:\n{output[-_SHOWN_OUTPUT:]}")
    by_rank = [records / str(rank) for rank in range(ranks)]
    for rank, path in enumerate(by_rank):
        if not path.exists():
            raise AssertionError(f"Rank {rank} of {ranks} neither stepped a torch optimizer nor called record.")
    return by_rank


def _largest_difference(records: Path, expected_records: Path, where: str, tolerance: float) -> float:
    largest = 0.0
    pairs = zip_longest(read_records(records), read_records(expected_records), fillvalue=("nothing", np.zeros(0)))
    for (name, actual), (expected_name, expected) in pairs:
        if name != expected_name or actual.shape != expected.shape:
            raise AssertionError(
                f"Where one process has {expected_name} of shape {expected.shape}, {where} has {name} of shape "
                f"{actual.shape}. Call record in the same way on every rank."
            )
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        with np.errstate(invalid="ignore"):
            error = np.abs(actual - expected)[~is_same].max(initial=0)
        difference = error / np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not difference <= tolerance:
            raise AssertionError(f"The first difference from one process is {difference:.1e}, on {where}, in {name}.")
        largest = max(largest, float(difference))
    return largest
