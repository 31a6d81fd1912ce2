"""Keeping some of a model's weights as they are while the others are trained."""

import fnmatch
from collections.abc import Sequence

import torch

from hvdtrain.models.potential import Potential
from hvdtrain.runtime.errors import InputError
from hvdtrain.training.state import TrainingState


def freeze(model: Potential, patterns: Sequence[str]) -> None:
    """Stop training the parameters that the patterns of model.freeze name, and those below them."""
    parameters = dict(model.network.named_parameters())
    for pattern in patterns:
        names = {*fnmatch.filter(parameters, pattern), *fnmatch.filter(parameters, f"{pattern}.*")}
        if not names:
            groups = dict.fromkeys(".".join(name.split(".")[:2]) for name in parameters)
            raise InputError(
                f"model.freeze has {pattern}, which matches no parameter. Choose from {', '.join(groups)}."
            )
        for name in names:
            parameters[name].requires_grad_(False)


def keep_absent_elements(state: TrainingState, present: Sequence[str]) -> None:
    """Hold the weights of the elements that the data lack, which weight decay, SOAP and replay would move."""
    absent = [place for place, symbol in enumerate(state.recipe.elements) if symbol not in present]
    if not absent:
        return
    index = torch.tensor(absent, device=state.model.scale.device)
    axes = state.model.axes("elements") or {}
    is_held = {}
    for name, table in state.model.named_parameters():
        if name in axes:
            is_held[name] = torch.zeros_like(table, dtype=torch.bool).index_fill_(axes[name], index, True)
    state.update.hold(is_held)
