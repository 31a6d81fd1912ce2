"""Other people's trainers on several ranks, against the same trainers alone."""

import math
from pathlib import Path

import pytest

from hvdtrain.testing import compare_ranks
from tests import harness
from tests.trainers import frames

SCRIPTS = Path(__file__).with_name("trainers")
# Each package's script, its environment, and the further arguments with which it resumes.
PACKAGES = {
    "nequip 0.6": ("nequip_0_6.py", ".venv-nequip-0.6.2", []),
    "nequip": ("nequip_today.py", ".venv", ["+ckpt_path=checkpoints/last.ckpt"]),
    "SchNetPack": ("spktrain.py", ".venv-schnetpack-2.2.0", []),
}


def test_a_loop_keeps_its_own_loader_loss_clipping_and_closure():
    assert compare_ranks(SCRIPTS / "own_loops.py", ranks=3) < 1e-9


@pytest.mark.full
def test_lightning_modules_stop_early_and_restart_as_they_do_alone():
    harness.require("lightning", "pytorch_lightning")
    assert compare_ranks(SCRIPTS / "lightning_modules.py", [2], ranks=2, restart=[9, "last.ckpt"]) < 1e-9


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    frames.write(folder)
    return folder


@pytest.fixture(params=PACKAGES)
def package(request):
    script, environment, resuming = PACKAGES[request.param]
    harness.require("nequip")
    folder = SCRIPTS.parents[1] / environment
    if not (folder / "ready").exists():
        pytest.skip(f"needs {request.param}: run `make peers`")
    return SCRIPTS / script, folder / "bin/python", resuming


@pytest.mark.full
def test_a_package_agrees_with_itself_alone_on_two_and_three_ranks(package, data):
    script, python, _ = package
    assert_printed(compare_ranks(script, [data, 3], ranks=[2, 3], python=python), 0, 1e-9)


@pytest.mark.full
def test_a_package_restarts_on_another_number_of_ranks_as_it_does_alone(package, data):
    script, python, resuming = package
    difference = compare_ranks(script, [data, 2], ranks=3, restart=[data, 3, *resuming], python=python)
    assert_printed(difference, 0, 1e-9)


@pytest.mark.full
@pytest.mark.parametrize("package", ["nequip", "SchNetPack"], indirect=True)
def test_a_packages_own_ddp_fails_the_same_check(package, data, monkeypatch):
    script, python, _ = package
    monkeypatch.setenv("DDP_PORT", str(harness.free_port()))
    assert_printed(compare_ranks(script, [data, 3], tolerance=math.inf, python=python), 1e-3, math.inf)


def assert_printed(difference, least, most):
    """docs/other-trainers.md quotes these."""
    print(f"The largest difference is {difference:.1e}.")
    assert least <= difference < most


WRONG_SCRIPT = """
import os, torch
from hvdtrain.testing import record

model = torch.nn.ModuleDict({"right": torch.nn.Linear(1, 1, bias=False), "wrong": torch.nn.Linear(1, 1, bias=False)})
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
for layer in model.values():
    torch.nn.init.ones_(layer.weight)
for step in range(1, 4):
    record("metrics", {"error": float("nan")})
    model["wrong"].weight.grad = torch.full((1, 1), 0.5 * (step == 2 and os.environ.get("HOROVOD_RANK") == "1"))
    optimizer.step()
"""


@pytest.mark.full
def test_the_comparison_names_the_first_tensor_that_differs_on_any_rank(tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_SCRIPT)
    with pytest.raises(AssertionError, match=r"5\.0e-01, on rank 1 of 2, in the weights after step 2: .*wrong\.weight"):
        compare_ranks(tmp_path / "wrong.py")


@pytest.mark.parametrize(("text", "message"), [("raise SystemExit('no data')", "(?s)alone.*no data"), ("", "neither")])
def test_a_script_that_fails_or_records_nothing_does_not_pass(tmp_path, text, message):
    (tmp_path / "script.py").write_text(text)
    with pytest.raises(AssertionError, match=message):
        compare_ranks(tmp_path / "script.py")
