"""A quick refusal of a model that cannot fit. Building it would end in the kernel killing the process."""

import psutil
import torch

from hvdtrain.evaluation.memory import SMALLER_MODEL
from hvdtrain.models.recipe import Recipe
from hvdtrain.runtime.errors import InputError

_COPIES = 7  # the weights, their gradient in parts and whole, two moments, the average and the best
_SURELY_SMALL = 64  # channels


def require_room(recipe: Recipe, device: torch.device) -> None:
    """Refuse a model whose weights and optimizer alone would not fit in the device's memory."""
    # Counting on the meta device imports torch's compiler, which takes seconds that a small model can be spared.
    if not recipe.architecture.builds_on_meta or _largest_size(recipe) <= _SURELY_SMALL:
        return
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in recipe.build(for_loading=True).parameters())
    needed = _COPIES * parameters * recipe.torch_dtype.itemsize
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    else:
        room = psutil.virtual_memory().total
    if needed > room:
        raise InputError(
            f"The model would have {parameters:,} parameters, and training them needs {needed / 1e9:,.0f} GB, but "
            f"{device} has {room / 1e9:,.0f} GB. To make it smaller, {SMALLER_MODEL}."
        )


def _largest_size(recipe: Recipe) -> int:
    """The largest width or count among the network's settings."""
    sizes = [0]
    for value in recipe.settings.values():
        items = value if isinstance(value, list) else [value]
        sizes += [item for item in items if isinstance(item, int)]
    return max(sizes)
