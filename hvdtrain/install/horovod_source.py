"""Horovod's source package, with the few lines changed that no setting can reach."""

import tarfile
from pathlib import Path

import torch

from hvdtrain.install.pip_calls import pip
from hvdtrain.runtime.errors import ExplainedError

HOROVOD = "horovod==0.28.1"

Change = tuple[str, str, str]  # the file, the old text and the new

# The connections that carry the traffic ignore the chosen interface and use the host name's address. That is the
# wrong network on many clusters, and a crash where the name resolves to loopback or to nothing.
_USE_THE_CHOSEN_INTERFACE: Change = (
    "horovod/common/gloo/gloo_context.cc",
    "  attr device_attr;\n  device_attr.iface = gloo_iface_;\n  device_attr.ai_family = AF_UNSPEC;\n"
    "  auto dev = CreateDevice(device_attr);\n\n  global_ctx = global_context.ctx;",
    "  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;\n  device_attr.ai_family = AF_UNSPEC;\n"
    "  auto dev = CreateDevice(device_attr);\n\n  global_ctx = global_context.ctx;",
)
# Horovod's thread talks to the other ranks once a cycle, with or without work. A short cycle takes a tenth of a core
# from the model, and a long one delays every collective. So an idle thread sleeps until a tensor wakes it. It still
# looks up every 50 ms, to notice a shutdown or a stall. Ranks with and without this change can work together.
_SLEEP_WHILE_IDLE: list[Change] = [
    ("horovod/common/tensor_queue.h", "#include <mutex>\n", "#include <condition_variable>\n#include <mutex>\n"),
    (
        "horovod/common/tensor_queue.h",
        "protected:\n",
        "  void WaitForTensor() {\n    std::unique_lock<std::mutex> lock(mutex_);\n"
        "    added_.wait_for(lock, std::chrono::milliseconds(50), [this] { return !tensor_table_.empty(); });\n  }\n\n"
        "protected:\n  std::condition_variable added_;\n",
    ),
    *(
        ("horovod/common/tensor_queue.cc", push, f"{push} added_.notify_one();")
        for push in ("tensor_table_.emplace(e.tensor_name, std::move(e));", "push(std::move(messages[i]));")
    ),
    (
        "horovod/common/operations.cc",
        "  // This delay determines thread frequency",
        "  if (state.process_set_table.Ids().size() == 1) "
        "state.process_set_table.Get(0).tensor_queue.WaitForTensor();\n"
        "  // This delay determines thread frequency",
    ),
]
# Even without NCCL, the build takes up any CUDA toolkit that it finds, and fails if that does not suit torch.
_LEAVE_CUDA_OUT: list[Change] = [
    ("CMakeLists.txt", "\nif(CMAKE_CUDA_COMPILER)\n", "\nif(FALSE)\n"),
    ("cmake/Modules/FindPytorch.cmake", 'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)', "set(Pytorch_CUDA FALSE)"),
]
_LEAVE_ROCM_OUT: Change = (
    "cmake/Modules/FindPytorch.cmake",
    'string(TOUPPER "${Pytorch_ROCM}" Pytorch_ROCM)',
    "set(Pytorch_ROCM FALSE)",
)
# The driver installs libcuda.so.1. The bare name is a link for developers, which many nodes and containers lack.
_OPEN_THE_DRIVER: Change = ("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so",', 'dlopen("libcuda.so.1",')


def changes(nccl: bool) -> list[Change]:
    for_gpus = [_OPEN_THE_DRIVER] if nccl else [*_LEAVE_CUDA_OUT, *([_LEAVE_ROCM_OUT] if torch.version.hip else [])]
    return [_USE_THE_CHOSEN_INTERFACE, *_SLEEP_WHILE_IDLE, *for_gpus]


def fetch(scratch: Path, nccl: bool) -> Path:
    """The folder of the changed source."""
    pip("download", "--no-build-isolation", "--no-deps", "--no-binary", "horovod", "-d", str(scratch), HOROVOD)
    archive = next(scratch.glob("horovod-*.tar.gz"))
    with tarfile.open(archive) as package:
        package.extraction_filter = getattr(tarfile, "data_filter", None)  # it came in Python 3.11.4
        package.extractall(scratch)
    source = scratch / archive.name.removesuffix(".tar.gz")
    for name, old, new in changes(nccl):
        text = (source / name).read_text()
        if text.count(old) != 1:
            raise ExplainedError(f"{name} in {archive.name} is not that of Horovod's release. Check pip's index.")
        (source / name).write_text(text.replace(old, new))
    return source
