"""A saved model with other elements or heads."""

from collections.abc import Sequence

import torch

from hvdtrain.models.potential import Potential
from hvdtrain.models.recipe import Recipe
from hvdtrain.models.saving import SavedModel
from hvdtrain.runtime.errors import InputError

_NEW_ELEMENT_SPREAD = 0.1  # of fresh weights, around the mean of the known elements'


def extended(base: SavedModel, recipe: Recipe, sources: Sequence[int], seed: int, name: str) -> Potential:
    """`recipe` is the base's, apart from its dtype, its core, its heads and more elements. Each head starts as a copy
    of the base's head in `sources`. `name` is the base's in messages. The core, if any, has yet to be fitted."""
    model, weights, old = recipe.build(seed, for_loading=True), dict(base.weights), base.recipe
    if list(sources) != list(range(len(old.heads))):
        if (axes := model.axes("heads")) is None:
            raise InputError(f"{name} cannot take more heads. Give all frames one head, and leave out replay.")
        weights |= {key: weights[key].index_select(axis, torch.tensor(sources)) for key, axis in axes.items()}
    if new := [symbol for symbol in recipe.elements if symbol not in old.elements]:
        if (axes := model.axes("elements")) is None:
            raise InputError(
                f"{name} does not have {', '.join(new)}, and cannot take new elements. Remove those frames, or train "
                "from scratch."
            )
        fresh, trained = model.state_dict(), dict(model.named_parameters())
        places = torch.tensor([recipe.elements.index(symbol) for symbol in old.elements])
        for key, axis in (item for item in axes.items() if item[0] in weights):
            known = weights[key].to(fresh[key].dtype)
            start = known.mean(axis, keepdim=True) + _NEW_ELEMENT_SPREAD * fresh[key] if key in trained else fresh[key]
            weights[key] = start.index_copy(axis, places, known)
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith("core.")}
    weights |= {key: tensor for key, tensor in model.state_dict().items() if key.startswith("core.")}
    recipe.load_weights(model, weights)
    return model
