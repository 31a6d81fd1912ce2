"""Running parts one after another, each under a time limit, whatever became of the one before."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gpu_check.report import PASSED, Outcome, Report

NOTES_VARIABLE = "GPU_CHECK_NOTES"  # names the file to which a part appends its section of the report
_LOG_LINES = 30


def run_parts(
    commands: Mapping[str, Sequence[str]], environment: Mapping[str, str], report: Report, device: str, limit: float
) -> int:
    """Returns the exit status. The report is written after each part, in case the job itself is ended."""
    failed = []
    for name, command in commands.items():
        log, notes = report.out / f"{name}.log", report.records / f"{name}.md"
        notes.write_text("")
        print(f"{name}: ", end="", flush=True)
        date, started = time.strftime("%Y-%m-%d %H:%M %Z"), time.monotonic()
        result = "interrupted"
        try:
            result = _run(command, {**environment, NOTES_VARIABLE: str(notes)}, log, limit)
        finally:
            seconds = time.monotonic() - started
            tail = [] if result == PASSED else log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            report.add(Outcome(name, result, device, date, seconds, notes.read_text(), tail))
            print(f"{result} ({seconds:.0f} s)", flush=True)
        if result != PASSED:
            failed.append(name)
    print(f"Failed: {', '.join(failed)}." if failed else "No part failed.", f"The report is {report.file}.")
    return 1 if failed else 0


def _run(command: Sequence[str], environment: Mapping[str, str], log: Path, limit: float) -> str:
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            print(error, file=output)
            return "could not start"
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return f"killed at the limit of {limit:g} s"
    finally:
        # Compilers or ranks that are left over would hold the cores and the GPU during the next part.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return f"failed with status {status}" if status else PASSED
