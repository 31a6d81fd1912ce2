"""Distributed training of interatomic potentials, with the same result on any number of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hvdtrain.runtime.imports import paused_collector

__version__ = "0.3.0"
__all__ = ["BalancedBatchSampler", "Calculator", "HorovodMixin", "InputError", "Trainer", "train"]

if TYPE_CHECKING:
    from hvdtrain.deploy.calculator import Calculator
    from hvdtrain.distributed.mixin.horovod_mixin import HorovodMixin
    from hvdtrain.distributed.sampler import BalancedBatchSampler
    from hvdtrain.jobs import Trainer, train
    from hvdtrain.runtime.errors import InputError

# Imported on first use, so that commands which need no torch start at once.
_MODULE_OF_NAME = {
    "BalancedBatchSampler": "distributed.sampler",
    "Calculator": "deploy.calculator",
    "HorovodMixin": "distributed.mixin.horovod_mixin",
    "InputError": "runtime.errors",
    "Trainer": "jobs",
    "train": "jobs",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_NAME:
        raise AttributeError(f"module 'hvdtrain' has no attribute {name!r}")
    with paused_collector():
        module = import_module(f"hvdtrain.{_MODULE_OF_NAME[name]}")
    return getattr(module, name)
