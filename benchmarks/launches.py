"""Counts the launches of a training step and of a force call of the default model: `python -m benchmarks.launches`.

It runs on the CPU. A launch is a torch operation that computes or copies, or a call of one of the fused kernels.
"""

import inspect
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import ase.io
import numpy as np
import torch
from ase.build import bulk
from torch.utils._python_dispatch import TorchDispatchMode

import hvdtrain
from hvdtrain.kernels.c_kernels import CKernels
from hvdtrain.kernels.generated import GeneratedKernels
from hvdtrain.training.step import Stepper

_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "_local_scalar_dense"}


class _Launches(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.namespace == "aten" and not operation.is_view and operation.overloadpacket.__name__ not in _FREE:
            self.counts[_caller()] += 1
        return operation(*args, **kwargs or {})


def _caller() -> str:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("hvdtrain."):
        frame = frame.f_back
    assert frame
    module, function = frame.f_globals["__name__"].removeprefix("hvdtrain."), frame.f_code.co_name
    names = {
        "product": "dense products",
        "mix": "dense products",
        "gradient": "autograd's backward pass, and joining the gradient",
    }
    return names.get(function, module)


def count(title: str, work: Callable[[], Any]) -> Any:
    with (
        mock.patch.object(CKernels, "product", GeneratedKernels.product),  # as on a GPU
        mock.patch.object(CKernels, "_launch", autospec=True, side_effect=CKernels._launch) as fused,
        _Launches() as launches,
    ):
        result = work()
    launches.counts["fused kernels"] = fused.call_count
    print(f"{launches.counts.total():4} in {title}")
    for place, number in launches.counts.most_common():
        print(f"{number:8} {place}")
    return result


def main(folder: Path) -> None:
    frames = [bulk("SiC", "zincblende", a=4.3 + n / 100, cubic=True) for n in range(8)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed)
        atoms.info |= {"energy": -seed, "stress": np.full(6, 0.01)}
        atoms.arrays["forces"] = np.sin(atoms.positions)
    ase.io.write(folder / "train.xyz", frames)
    config = {
        "output": str(folder / "run"),
        "device": "cpu",
        "data": {"train": str(folder / "train.xyz"), "validation": 0},
        "model": {"kernels": "fused"},
        "loss": {"stress": 1.0},
        "optimizer": {"name": "adam"},
        "training": {"batch_size": 4, "epochs": 1},
    }
    real_step = Stepper.step

    def step(stepper: Stepper, *arguments: Any) -> Any:
        if not stepper._state.position.step:  # the first step also makes the optimizer's state
            return real_step(stepper, *arguments)
        return count("a training step with stress and Adam", lambda: real_step(stepper, *arguments))

    with mock.patch.object(Stepper, "step", step):
        calculator = hvdtrain.Calculator(hvdtrain.train(config).model, "cpu", "fused")
    count("a force call with stress", lambda: calculator.calculate(frames[0]))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
