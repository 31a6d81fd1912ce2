"""Networks of the user's own, named as `package.module:factory`."""

import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from hvdtrain.models.architecture import Architecture, NetworkPlan
from hvdtrain.runtime.errors import InputError


class Factory(Architecture):
    """The architecture of every network that a user's function builds."""

    defaults: Mapping[str, Any] = {"optimizer.name": "adam", "loss.kind": "mse"}  # the others were tuned on our models
    runs_users_code = True

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return dict(options)

    def build(self, plan: NetworkPlan) -> nn.Module:
        return _call(plan.name, plan.elements, plan.cutoff, plan.settings).to(plan.dtype)


def _call(name: str, elements: list[str], cutoff: float, options: Mapping[str, Any]) -> nn.Module:
    """Return the network that the named factory builds, once it is known to be usable."""
    factory = _find(name)
    try:
        inspect.signature(factory).bind(elements, cutoff, **options)
    except TypeError as error:
        raise InputError(
            f"{name} cannot be called as factory(elements, cutoff, **options): {error}. Check model.options."
        ) from None
    network = factory(list(elements), cutoff, **options)
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} returned a {type(network).__name__}. It must return a torch.nn.Module.")
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise InputError(f"{name} returned a model with lazy layers. Give every layer its input size.")
    return network


def _find(name: str) -> Callable[..., Any]:
    """Import and return the function or class that `package.module:factory` names."""
    module_name, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that a stray file cannot replace an installed package
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"The model {name} cannot be imported: {error}. Install that, or work in the folder that holds it."
        ) from None
    factory: Any = module
    for part in attribute.split("."):
        factory = getattr(factory, part, None)
    if not callable(factory):
        where = getattr(module, "__file__", None) or module_name
        raise InputError(f"The model is {name}, but {where} has no function or class {attribute}. Check model.name.")
    return factory
