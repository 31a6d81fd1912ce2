"""init, doctor and install-horovod, and a first run as a new user makes it."""

import re
from importlib import metadata

import pytest
import torch

from hvdtrain.cli import main
from hvdtrain.config.loading import as_dict, load_config
from hvdtrain.distributed import engine, self_test
from hvdtrain.install import cuda_toolkit, horovod_source, installer
from hvdtrain.reporting.doctor import describe_machine
from hvdtrain.runtime.errors import InputError
from tests import harness

PRESET = ["model.products=2", "model.radial_decay=true"]


@pytest.mark.full
def test_init_then_two_ranks(tmp_path):
    assert main(["init", str(tmp_path)]) == 0
    job = harness.Job(2, "hvdtrain", "config.yaml", "training.epochs=8", cwd=tmp_path).finish()
    assert "run/model.safetensors" in job.stdout and "Test RMSE" in job.stdout
    losses = [record["loss"] for record in harness.records(tmp_path / "run", "validation")]
    assert losses[-1] < losses[0] / 3
    defaults = re.search(r"Defaults for these frames: (.*)\.", job.stdout)[1]
    defaults = re.split(r", (?=[a-z])", defaults.replace(": ", "="))
    expected = load_config(tmp_path / "config.yaml", ["training.epochs=8", *defaults, *PRESET])
    assert as_dict(load_config(tmp_path / "run/config.yaml")) == as_dict(expected)


def test_init_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "train.xyz").write_text("mine")
    assert main(["init", str(tmp_path)]) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.full
def test_doctor_tries_a_collective(capsys):
    assert main(["doctor"]) == 0
    assert "two-rank allreduce gave the right sum" in capsys.readouterr().out


def test_doctor_without_horovod_says_that_one_process_works(capsys, monkeypatch):
    def distribution(name, real=metadata.distribution):
        return real("no-such-package" if name == "horovod" else name)

    monkeypatch.setattr(metadata, "distribution", distribution)
    assert main(["doctor"]) == 0
    assert "One process works" in capsys.readouterr().out


@pytest.fixture
def with_nccl(monkeypatch):
    """A Horovod that claims to have NCCL, and has passed its trial on the CPU."""
    monkeypatch.setattr(engine.import_horovod(), "nccl_built", lambda: True)
    monkeypatch.setattr(installer, "install_horovod", lambda *_: None)
    monkeypatch.setattr(self_test, "try_two_ranks", lambda: "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.full
def test_the_install_tries_nccl_on_a_gpu_or_says_that_it_has_not(with_nccl, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert main(["install-horovod"]) == 0
    assert "NCCL has not been tried" in capsys.readouterr().out
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    assert main(["install-horovod"]) == 1  # the real rank finds no such GPU
    error = capsys.readouterr().err
    assert re.search(r"NCCL on cuda:0 failed:\n.*cuda", error, re.IGNORECASE) and "Traceback" not in error


def test_the_program_that_tries_nccl_passes_on_a_device_that_works():
    assert "right sum" in harness.python_job(1, "hvdtrain.distributed.self_test_rank", "cpu").finish().stdout


def test_rocm_is_not_taken_for_cuda(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    harness.fake_command(tmp_path, monkeypatch, "nvidia-smi", "echo 0, GPU-a, Card, 0, 1000")
    text = describe_machine()
    assert "built for ROCm 6.4" in text and "nvidia-smi" not in text
    assert main(["install-horovod", "--nccl"]) == 2
    assert "built for ROCm" in capsys.readouterr().err
    assert any("+set(Pytorch_ROCM FALSE)" in patch.read_text() for patch in horovod_source.patches(nccl=False))


def test_the_nccl_build_opens_the_driver_by_its_versioned_name():
    assert any('"libcuda.so.1"' in patch.read_text() for patch in horovod_source.patches(nccl=True))


def test_architectures_that_nvcc_does_not_know_are_left_out_unless_asked_for(tmp_path, monkeypatch, caplog):
    (tmp_path / "bin").mkdir()
    nvcc = "case $1 in --version) echo release 12.4;; --list-gpu-code) echo sm_70 sm_80 sm_90;; esac"
    harness.fake_command(tmp_path / "bin", monkeypatch, "nvcc", nvcc)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path))
    assert cuda_toolkit.toolkit_environment(tmp_path, "80,90,100,120")["HOROVOD_BUILD_CUDA_CC_LIST"] == "80,90"
    assert "architectures 100,120" in caplog.text
    monkeypatch.setenv("HOROVOD_BUILD_CUDA_CC_LIST", "90,120")
    with pytest.raises(InputError, match=r"architectures 120\. .*70,80,90"):
        cuda_toolkit.toolkit_environment(tmp_path, "90,120")


def test_condas_toolkit_is_given_to_the_build_in_the_usual_layout(tmp_path, monkeypatch):
    conda = tmp_path / "conda"
    for name in ("include/cuda_runtime.h", "lib/libcudart.so"):
        (conda / "targets/x86_64-linux" / name).parent.mkdir(parents=True)
        (conda / "targets/x86_64-linux" / name).touch()
    (conda / "bin").mkdir()
    harness.fake_command(conda / "bin", monkeypatch, "nvcc", "echo release 12.8 sm_90")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setenv("CUDA_HOME", str(conda))
    monkeypatch.setenv("HOROVOD_NCCL_HOME", str(tmp_path))
    environment = cuda_toolkit.toolkit_environment(tmp_path, "90")
    home = tmp_path / environment["HOROVOD_CUDA_HOME"]
    assert (home / "include/cuda_runtime.h").exists() and (home / "lib64/libcudart.so").exists()
    assert environment["HOROVOD_BUILD_CUDA_CC_LIST"] == "90"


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
