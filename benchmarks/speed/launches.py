"""Counting launches on a CPU. A launch is a torch operation that computes or copies, or a call of a fused kernel."""

import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ase.io
import numpy as np
from ase.build import bulk
from torch.utils._python_dispatch import TorchDispatchMode

import hvdtrain
from benchmarks.harness import Options
from hvdtrain.kernels.c.kernels import CKernels
from hvdtrain.kernels.fused import FusedKernels
from hvdtrain.training.step import Stepper

_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "_local_scalar_dense"}
_PLACES = {"product": "dense products", "mix": "dense products", "gradient": "autograd, and joining the gradient"}


def count_launches(options: Options) -> Iterator[str]:
    """The launches of a training step and of a force call of the default model."""
    frames = [bulk("SiC", "zincblende", a=4.3 + number / 100, cubic=True) for number in range(8)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed)
        atoms.info |= {"energy": -seed, "stress": np.full(6, 0.01)}
        atoms.arrays["forces"] = np.sin(atoms.positions)
    ase.io.write(options.folder / "train.xyz", frames)
    config = {
        "output": options.folder / "run",
        "device": "cpu",
        "data": {"train": options.folder / "train.xyz", "validation": 0},
        "model": {"kernels": "fused"},
        "loss": {"stress": 1.0},
        "optimizer": {"name": "adam"},
        "training": {"batch_size": 4, "epochs": 1},
    }
    real_step = Stepper.step
    by_step = []

    def counted_step(*arguments: Any) -> Any:
        with _counting() as counts:
            by_step.append(counts)
            return real_step(*arguments)

    with mock.patch.object(Stepper, "step", counted_step):
        model = hvdtrain.train(config).model
    yield from _describe("a training step with stress and Adam", by_step[-1])  # the first also makes Adam's state
    calculator = hvdtrain.Calculator(model, "cpu", "fused")
    with _counting() as counts:
        calculator.calculate(frames[0])
    yield from _describe("a force call with stress", counts)


def _describe(title: str, counts: Counter[str]) -> Iterator[str]:
    yield f"{counts.total():4} in {title}"
    for place, number in counts.most_common():
        yield f"{number:8} {place}"


@contextmanager
def _counting() -> Iterator[Counter[str]]:
    with (
        mock.patch.object(CKernels, "product", FusedKernels.product),  # as on a GPU
        mock.patch.object(CKernels, "_launch", autospec=True, side_effect=CKernels._launch) as fused,
        _TorchLaunches() as launches,
    ):
        yield launches.counts
    launches.counts["fused kernels"] = fused.call_count


class _TorchLaunches(TorchDispatchMode):
    """Counts torch's operations by the place in hvdtrain that calls them."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation.namespace == "aten" and not operation.is_view and operation.overloadpacket.__name__ not in _FREE:
            self.counts[_caller()] += 1
        return operation(*args, **kwargs or {})


def _caller() -> str:
    frame = inspect.currentframe()
    while not frame.f_globals.get("__name__", "").startswith("hvdtrain."):
        frame = frame.f_back
    return _PLACES.get(frame.f_code.co_name, frame.f_globals["__name__"].removeprefix("hvdtrain."))
