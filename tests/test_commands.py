"""init, doctor and install-horovod, and a first run as a new user makes it."""

import re

import pytest
import torch

from hvdtrain.cli import main
from hvdtrain.config.loading import load_config
from hvdtrain.install import installer
from hvdtrain.reporting.doctor import describe_machine
from tests import harness


def test_init_then_two_ranks(tmp_path):
    assert main(["init", str(tmp_path)]) == 0
    job = harness.Job(2, "hvdtrain", "config.yaml", "training.epochs=8", cwd=tmp_path).finish()
    assert "run/model.safetensors" in job.stdout and "Test RMSE" in job.stdout
    losses = [record["loss"] for record in harness.records(tmp_path / "run", "validation")]
    assert losses[-1] < losses[0] / 3
    assert load_config(tmp_path / "run/config.yaml") == load_config(tmp_path / "config.yaml", ["training.epochs=8"])


def test_init_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "train.xyz").write_text("mine")
    assert main(["init", str(tmp_path)]) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_doctor_proves_a_collective(capsys):
    assert main(["doctor"]) == 0
    assert "two-rank allreduce gave the right sum" in capsys.readouterr().out


def test_doctor_notices_a_horovod_built_for_another_torch(capsys, monkeypatch):
    built_for = torch.__version__
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    assert main(["doctor"]) == 1
    assert f"built for torch {built_for}, but torch 9.9.9 is installed" in capsys.readouterr().err


@pytest.mark.parametrize(("compiler", "message"), [("no-such-c++", "was not found"), ("false", "needs C++20")])
def test_install_horovod_explains_a_missing_compiler(capsys, monkeypatch, compiler, message):
    monkeypatch.setenv("CXX", compiler)
    assert main(["install-horovod"]) == 2
    error = capsys.readouterr().err
    assert message in error and "apt install g++" in error


@pytest.mark.parametrize(
    ("words", "message"),
    [(["docter"], "hvdtrain doctor"), (["train", "c.yaml"], "hvdtrain CONFIG"), (["no.yaml"], "hvdtrain init")],
)
def test_mistyped_commands(capsys, words, message):
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_doctor_shows_which_gpus_are_free(tmp_path, monkeypatch):
    gpus = "0, GPU-a, Card, 900, 1000\\n1, GPU-b, Card, 0, 1000\\n"
    script = f"case $1 in --query-gpu*) printf '{gpus}';; *) echo GPU-a;; esac"
    harness.fake_command(tmp_path, monkeypatch, "nvidia-smi", script)
    assert re.search(r"\n0 +Card +900 of 1000 MiB +busy.*\n1 +Card +0 of 1000 MiB +free", describe_machine())


def test_nccl_needs_a_cuda_torch(capsys, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["install-horovod", "--nccl"]) == 2
    assert "needs a CUDA build of torch" in capsys.readouterr().err


@pytest.mark.parametrize(("inherited", "jobs"), [("", 3), (" -- ARGS=-x", 3), ("w -j5 --jobserver-auth=3,4", 5)])
def test_the_build_starts_a_compiler_per_core_unless_told(monkeypatch, inherited, jobs):
    monkeypatch.setattr(installer, "usable_cores", lambda: [0, 1, 2])
    assert installer._make_flags(inherited) == f"-j{jobs}"
