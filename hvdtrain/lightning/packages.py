"""Lightning is published under two names, whose classes are copies that know nothing of each other."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_NAMES = ("lightning.pytorch", "pytorch_lightning")

PACKAGES = [import_module(name) for name in _NAMES if find_spec(name.partition(".")[0])]
if not PACKAGES:
    raise ImportError('HorovodStrategy needs Lightning. In a clone of hvdtrain, run: pip install ".[lightning]"')

# Each package's Trainer checks that a strategy is one of its own.
EitherStrategy: Any = type("EitherStrategy", tuple(package.strategies.Strategy for package in PACKAGES), {})


def package_of(module: Any) -> ModuleType:
    """Return the package that a LightningModule belongs to, or the first if there is no module yet."""
    return next((package for package in PACKAGES if isinstance(module, package.LightningModule)), PACKAGES[0])
