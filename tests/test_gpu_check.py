"""The scripts of `make gpu-bundle` and `make gpu-check`, with small programs in place of the parts."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from hvdtrain.install.horovod_source import HOROVOD
from scripts import gpu_bundle
from tests import harness
from tests.test_gpu import assert_near

SCRIPT = Path(__file__).parents[1] / "scripts/gpu_check.sh"


def check(folder, monkeypatch, python, **variables):
    """Run the check with a shell script as its Python, and return the exit status and the report."""
    harness.fake_command(folder, monkeypatch, "python", python)
    environment = os.environ | {"PYTHON": "true", "DEVICE": "cpu"} | variables
    status = subprocess.run(["bash", SCRIPT], cwd=folder, env=environment).returncode
    return status, (folder / variables["OUT"] / "report.md").read_text()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_goes_on_after_parts_that_fail_hang_or_cannot_start(tmp_path, monkeypatch):
    python = """case "$*" in
        *float32) echo The sum is wrong.; exit 3 ;;
        *float64) sleep 600 & echo $!; wait ;;
        *resume) ./absent ;;
    esac"""
    parts = "kernels-float32 kernels-float64 resume calculator"
    status, report = check(tmp_path, monkeypatch, python, PART=parts, PART_SECONDS="2", OUT="out")
    assert status == 1
    assert "kernels-float32: failed with status 3" in report
    assert "The sum is wrong." in report
    assert "kernels-float64: killed at the limit of 2 s" in report
    assert "resume: failed with status 127" in report
    assert "calculator: passed" in report
    assert not is_alive(int((tmp_path / "out/kernels-float64.log").read_text().split()[0]))


def test_parts_that_run_one_at_a_time_share_a_report(tmp_path, monkeypatch):
    failing = 'case "$*" in *resume) echo The sum is wrong.; exit 1 ;; esac'
    status, _ = check(tmp_path, monkeypatch, failing, PART="resume", OUT="first")
    assert status == 1
    status, report = check(tmp_path, monkeypatch, "echo It took 3 ms.", PART="speed", OUT="second")
    assert status == 0
    for text in ("The sum is wrong.", "It took 3 ms.", "calculator: not run"):
        assert text in report
    _, report = check(tmp_path, monkeypatch, "true", PART="resume", OUT="second")
    assert "resume: passed" in report
    assert "The sum is wrong." not in report


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1e-12, 3e-12], [1e-12, 2e-12]), ([float("nan"), 2], [1, 2]), ([1], [1, 1]), ([0], [0]), ([], [])],
)
def test_a_comparison_needs_real_values_that_agree(actual, expected):
    assert_near([1e-12, 2e-12], [1e-12, 2e-12], 1e-8)
    with pytest.raises(AssertionError):
        assert_near(actual, expected, 1e-8)


def test_the_bundle_holds_the_horovod_that_the_installer_builds():
    assert gpu_bundle.HOROVOD == HOROVOD
