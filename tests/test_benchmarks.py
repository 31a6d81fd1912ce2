"""Every part of the benchmarks still runs, with tiny sizes. No time or error is judged."""

import re
from importlib import import_module

import pytest

from tests import harness

PEERS = {
    "nequip": "nequip",
    "nequip-compiled": "nequip",
    "nequip-ddp": "nequip",
    "nequip-epoch": "nequip",
    "sevennet": "sevenn",
    "fine-tuning": "sevenn",
    "replay": "sevenn",
    "charges": "tblite",
    "student": "sevenn",
}


def parts():
    for command in ("speed", "scaling", "accuracy"):
        for part in import_module(f"benchmarks.{command}.__main__").PARTS:
            yield command, part


@pytest.mark.full
@pytest.mark.parametrize(("command", "part"), list(parts()))
def test_a_part_gives_figures(command, part, real_data, request):
    if part in PEERS:
        harness.require(PEERS[part])
    if part.endswith("mace"):
        request.getfixturevalue("mace_python")
    if part in ("snap", "lammps", "student"):
        request.getfixturevalue("pypi")
    output = harness.python_job(None, f"benchmarks.{command}", part, "--quick").finish(timeout=900).stdout
    figures = output.partition(f"{part}:\n")[2]
    assert re.search(r"\d", figures), output
    assert not re.search(r"\b(nan|inf)\b", figures), output
