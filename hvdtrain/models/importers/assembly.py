"""From converted weights to a model: the parts that are the same for every architecture."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from ase.data import atomic_numbers, chemical_symbols
from torch import Tensor

from hvdtrain.models.importers.refusals import UnreadableError, UnsupportedError, shown
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel


def element_symbols(numbers: Sequence[int]) -> list[str]:
    """Return the symbols for some atomic numbers, or refuse them if one is no element's."""
    if not all(0 < number < len(chemical_symbols) for number in numbers):
        raise UnsupportedError(f"the atomic numbers {shown(numbers)}")
    return [chemical_symbols[number] for number in numbers]


def assemble(recipe: Recipe, network: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> SavedModel:
    """Return the model with a recipe and converted tensors, after checking that they make sense.

    `network` has the network's tensors, and `others` the rest of the potential's. Constants may be left out.

    The elements come in the file's order, and leave sorted. The weights stay in float64, because folding factors into
    float32 would round them a second time.
    """
    elements = recipe.elements
    heads = recipe.heads
    if len(set(elements)) < len(elements) or not all(atomic_numbers.get(symbol) for symbol in elements):
        raise UnsupportedError(f"atom types that are not one element each ({shown(elements)})")
    if len(set(heads)) < len(heads) or not all(isinstance(head, str) and head for head in heads):
        raise UnreadableError(f"its heads are named {shown(heads)}")
    if not 0 < recipe.cutoff < 100:
        raise UnreadableError(f"its cutoff is {recipe.cutoff} Å")
    potential = replace(recipe, dtype="float64").build()
    converted = {f"network.{name}": tensor for name, tensor in network.items()} | dict(others)
    unset = {name for name, _ in potential.named_parameters()} - set(converted)
    assert not unset, f"no conversion gives {sorted(unset)}"
    potential.load_state_dict(potential.state_dict() | converted)

    weights = dict(potential.state_dict())
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise UnreadableError("its settings give weights that are not finite")
    order = sorted(range(len(elements)), key=lambda place: atomic_numbers[elements[place]])
    for name, axis in (potential.axes("elements") or {}).items():
        weights[name] = weights[name].index_select(axis, torch.tensor(order))
    return SavedModel(replace(recipe, elements=[elements[place] for place in order]), weights, {})
