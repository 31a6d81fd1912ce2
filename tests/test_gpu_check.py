"""The runner of `make gpu-check`, with small programs in place of its parts."""

import os
import sys
from importlib import metadata
from pathlib import Path

import psutil
import pytest

from gpu_check.bundle import HOROVOD
from gpu_check.check import Check
from gpu_check.comparison import difference
from gpu_check.folders import ROOT
from gpu_check.report import Report
from gpu_check.runner import NOTES_VARIABLE, run_parts

PARTS = ("fails", "hangs", "absent", "passes")
PASSES = [sys.executable, "-c", "from gpu_check.check import Check; Check('cpu', None).note('It took 3 ms.')"]
FAILS = [sys.executable, "-c", "raise SystemExit('The sum is wrong.')"]


def run(commands: dict[str, list[str]], records: Path, out: Path, limit: float = 60) -> tuple[int, str]:
    report = Report(PARTS, records, out)
    status = run_parts(commands, os.environ | {"PYTHONPATH": str(ROOT)}, report, "cpu", limit)
    assert list(out.glob("*.md")) == [report.file]
    return status, report.file.read_text()


def test_goes_on_after_parts_that_fail_hang_or_cannot_start(tmp_path: Path) -> None:
    commands = {
        "fails": ["sh", "-c", "echo The sum is wrong.; exit 3"],
        "hangs": ["sh", "-c", "sleep 600 & echo $!; wait"],
        "absent": [str(tmp_path / "absent")],
        "passes": ["true"],
    }
    status, text = run(commands, tmp_path / "records", tmp_path / "out", limit=1)
    assert status == 1
    assert "| fails | **failed with status 3** |" in text and "The sum is wrong." in text
    assert "| hangs | **killed at the limit of 1 s** |" in text
    assert "| absent | **could not start** |" in text
    assert "| passes | passed |" in text
    child = int((tmp_path / "out" / "hangs.log").read_text())
    alive = [p for p in psutil.process_iter(["status"]) if p.pid == child and p.info["status"] != psutil.STATUS_ZOMBIE]
    assert not alive


def test_parts_that_run_one_at_a_time_share_a_report(tmp_path: Path) -> None:
    assert run({"fails": FAILS}, tmp_path / "records", tmp_path / "first")[0] == 1
    status, text = run({"passes": PASSES}, tmp_path / "records", tmp_path / "second")
    assert status == 0
    assert "The sum is wrong." in text and "It took 3 ms." in text and "| hangs | not run |" in text
    _, text = run({"fails": PASSES}, tmp_path / "records", tmp_path / "second")
    assert "| fails | passed |" in text and "The sum is wrong." not in text


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("actual", "expected", "failed"),
    [
        ([1e-12, 2e-12], [1e-12, 2e-12], False),
        ([1e-12, 3e-12], [1e-12, 2e-12], True),
        ([float("nan"), 2], [1, 2], True),
        ([1], [1, 1], True),
        ([0], [0], True),
        ([], [], True),
    ],
)
def test_a_comparison_needs_real_values_that_agree(
    actual: list[float], expected: list[float], failed: bool, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv(NOTES_VARIABLE, str(tmp_path / "notes.md"))
    check = Check("cpu", tmp_path)
    check.at_most("difference", difference(actual, expected), 1e-8)
    assert check.failed == failed


def test_the_bundle_holds_the_horovod_that_the_installer_builds() -> None:
    assert f"horovod=={metadata.version('horovod')}" == HOROVOD
