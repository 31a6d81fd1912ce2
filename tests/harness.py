"""Starting real ranks, and comparing what runs leave behind."""

import importlib.util
import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid

import numpy as np
import psutil
import pytest
from safetensors.numpy import load as load_model

from hvdtrain.training.folder.checkpoints import Checkpoints

TOLERANCE = 1e-8


class Job:
    """A command on `ranks` ranks of horovodrun, or without a launcher if `ranks` is None."""

    def __init__(self, ranks, *command, cwd=None, env=None):
        self._marker = uuid.uuid4().hex
        launcher = [] if ranks is None else ["horovodrun", "--gloo", "-np", str(ranks)]
        environment = os.environ | {"HVDTRAIN_TEST_JOB": self._marker} | (env or {})
        self.process = subprocess.Popen(
            [*launcher, *map(str, command)],
            cwd=cwd,
            env={name: value for name, value in environment.items() if value is not None},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, status=0, timeout=400):
        try:
            self.raw_stdout, self.raw_stderr = self.process.communicate(timeout=timeout)
        except BaseException:
            self.kill()
            raise
        self.stdout, self.stderr = (re.sub(r"\[\d+\]<std...>:", "", t) for t in (self.raw_stdout, self.raw_stderr))
        assert status is None or self.process.returncode == status, self.raw_stdout + self.raw_stderr
        return self

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("HVDTRAIN_TEST_JOB") == self._marker]

    def kill(self):
        for process in self.processes():
            if process.is_running():
                process.kill()


def python_job(ranks, module, *arguments, **options):
    return Job(ranks, sys.executable, "-m", module, *arguments, **options)


def require(*packages):
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}: run `make peers`")


def fake_command(folder, monkeypatch, name, script):
    """Put a shell script first on the path."""
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def status(run):
    path = run / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def records(run, split=None):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in lines if split in (None, record["split"])]


def last_checkpoint(run):
    return Checkpoints(run / "checkpoints").load_newest()


def assert_close(actual, expected, tolerance=TOLERANCE, where=""):
    """Nested containers of numbers, arrays and text."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected.keys() - {"seconds", "timing"}:
            assert_close(actual[key], expected[key], tolerance, f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for place, pair in enumerate(zip(actual, expected, strict=True)):
            assert_close(*pair, tolerance, f"{where}.{place}")
    elif expected is None or isinstance(expected, str):
        assert actual == expected, where
    elif np.shape(expected):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False, err_msg=where)
    else:
        assert float(actual) == pytest.approx(float(expected), rel=0, abs=tolerance), where


def assert_same_moments(actual, expected, tolerance):
    """An optimizer's running squares can be far smaller than any absolute tolerance, so each is held to its size."""
    assert actual.keys() == expected.keys()
    for moment, values in expected.items():
        if not isinstance(values, dict):
            for ours, theirs in zip(actual[moment], values, strict=True) if isinstance(values, list) else ():
                assert_close(ours, theirs, 100 * tolerance * float(theirs.abs().max()), moment)
            continue
        sizes = {name: float(tensor.abs().max()) for name, tensor in values.items()}
        for name, size in sizes.items():  # the floor is for a gradient that is rounding error alone
            limit = 100 * tolerance * max(size, 1e-6 * max(sizes.values()))
            assert_close(actual[moment][name], values[name], limit, f"{moment}.{name}")


def assert_same_run(run, reference, tolerance=TOLERANCE):
    """The same weights, EMA, optimizer, best model, metrics and status."""
    assert_close(status(run), status(reference), where="status")
    assert_close(records(run), records(reference), tolerance, "metrics")
    models = (load_model((path / "model.safetensors").read_bytes()) for path in (run, reference))
    assert_close(*models, tolerance, "model")
    ours, theirs = last_checkpoint(run), last_checkpoint(reference)
    for part in ("weights", "ema", "optimizer", "schedule", "position"):
        assert_close(ours[part], theirs[part], tolerance, part)
    assert_same_moments(ours["optimizer"], theirs["optimizer"], tolerance)
