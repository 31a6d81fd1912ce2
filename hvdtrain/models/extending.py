"""A saved model with other elements or heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hvdtrain.data.reading.electronic_state import UNSTATED, Stated
from hvdtrain.data.states import known_state
from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import FrameError, InputError

_NEW_ELEMENT_SPREAD = 0.1  # of fresh weights, around the mean of the known elements'


def extended(base: SavedModel, recipe: Recipe, sources: Sequence[int], seed: int, name: str) -> Potential:
    """Return the potential of `recipe`, with the weights of `base` wherever that has them.

    `recipe` is the base's, apart from its dtype, its core, its heads, its states and more elements. Each head starts
    as a copy of the base's head in `sources`. `name` is the base's in messages. Any core has yet to be fitted.
    """
    model = recipe.build(seed, for_loading=True)
    weights = {key: tensor for key, tensor in base.weights.items() if not key.startswith("core.")}
    if recipe.takes_states:
        weights |= _for_new_states(model, base, recipe)
    if list(sources) != list(range(len(base.recipe.heads))):
        weights |= _copied_heads(model, weights, sources, name)
    if not set(recipe.elements) <= set(base.recipe.elements):
        weights |= _with_new_elements(model, weights, base.recipe.elements, name)
    weights |= {key: tensor for key, tensor in model.state_dict().items() if key.startswith("core.")}
    recipe.load_weights(model, weights)
    return model


def _for_new_states(model: Potential, base: SavedModel, recipe: Recipe) -> dict[str, Tensor]:
    """Return the tensors that depend on the state. One that the base does not know starts at zero."""
    old_states = base.recipe.input_states
    sources = []
    for state in recipe.input_states:
        try:
            sources.append(old_states.index(known_state(Stated(state[0], state[1] or UNSTATED), old_states)))
        except FrameError:
            sources.append(len(old_states))
    tensors = {}
    for key, axis in {"states.energies": 1, "network.state_embedding.rows": 0}.items():
        fresh = model.state_dict().get(key)
        if fresh is None:  # a factory's network has no embedding
            continue
        shape = (len(base.recipe.heads), 1) if axis else (1, fresh.shape[1])
        parts = [base.weights[key].to(fresh.dtype)] if old_states else []
        tensors[key] = torch.cat([*parts, fresh.new_zeros(shape)], axis).index_select(axis, torch.tensor(sources))
    return tensors


def _copied_heads(model: Potential, weights: dict[str, Tensor], sources: Sequence[int], name: str) -> dict[str, Tensor]:
    """Return the tensors that depend on the head, with the entries of the heads in `sources`."""
    axes = model.axes("heads")
    if axes is None:
        raise InputError(f"{name} cannot take more heads. Give all frames one head, and leave out replay.")
    return {key: weights[key].index_select(axis, torch.tensor(sources)) for key, axis in axes.items()}


def _with_new_elements(
    model: Potential, weights: dict[str, Tensor], old_elements: list[str], name: str
) -> dict[str, Tensor]:
    """Return the tensors that depend on the element, with entries for all of the model's elements."""
    axes = model.axes("elements")
    if axes is None:
        new_elements = [symbol for symbol in model.elements if symbol not in old_elements]
        raise InputError(
            f"{name} does not have {', '.join(new_elements)}, and cannot take new elements. Remove those frames, or "
            "train from scratch."
        )
    fresh_weights = model.state_dict()
    parameters = dict(model.named_parameters())
    old_places = torch.tensor([model.elements.index(symbol) for symbol in old_elements])
    widened = {}
    for key, axis in axes.items():
        if key not in weights:
            continue
        start = fresh_weights[key]
        old_entries = weights[key].to(start.dtype)
        if key in parameters:
            start = old_entries.mean(axis, keepdim=True) + _NEW_ELEMENT_SPREAD * start
        widened[key] = start.index_copy(axis, old_places, old_entries)
    return widened
