"""What a script leaves for `compare_ranks`: one file for each record, in a folder for each rank."""

import gc
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from hvdtrain.distributed.launchers import detect_launch

FOLDER_VARIABLE = "HVDTRAIN_RECORDS"

_record_numbers = itertools.count()


def record(name: str, values: Any) -> None:
    """Note a number or a tensor, or nested mappings and lists of them, for `compare_ranks`. Otherwise do nothing."""
    if FOLDER_VARIABLE not in os.environ:
        return
    launch = detect_launch()
    folder = Path(os.environ[FOLDER_VARIABLE], str(launch.rank if launch else 0))
    folder.mkdir(parents=True, exist_ok=True)
    # The place keeps the order, which safetensors does not.
    arrays = {f"{place:06} {label}": array for place, (label, array) in enumerate(_arrays(name, values))}
    safetensors.numpy.save_file(arrays, folder / f"{next(_record_numbers):09}.safetensors")


def read_records(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each name and value that one rank has recorded, in their order."""
    for path in sorted(folder.iterdir()):
        for key, array in sorted(safetensors.numpy.load_file(path).items()):
            yield key.partition(" ")[2], array


def _arrays(name: str, values: Any) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(values, list | tuple):
        values = dict(enumerate(values))
    if isinstance(values, Mapping):
        for key, value in values.items():
            yield from _arrays(f"{name}: {key}", value)
    elif isinstance(values, Tensor):
        yield name, values.detach().cpu().double().contiguous().numpy()
    elif values is not None and not isinstance(values, str):
        yield name, np.array(values, dtype=np.float64)


def record_every_step() -> None:
    """Record the parameters of every torch optimizer after each of its steps."""
    steps = itertools.count(1)
    names: WeakKeyDictionary[torch.optim.Optimizer, dict[int, str]] = WeakKeyDictionary()

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in names:
            names[optimizer] = _parameter_names()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        named = {}
        for place, parameter in enumerate(parameters):
            named[f"parameter {place} ({names[optimizer].get(id(parameter), 'unnamed')})"] = parameter
        record(f"the weights after step {next(steps)}", named)

    register_optimizer_step_post_hook(after_step)


def _parameter_names() -> dict[int, str]:
    """Each parameter's name in the largest module that holds it, by its id. An optimizer knows no names."""
    names: dict[int, str] = {}
    for item in gc.get_objects():
        if issubclass(type(item), nn.Module) and "_parameters" in vars(item):
            for name, parameter in item.named_parameters():
                name = name.removeprefix("module.")  # a parallel wrapper's
                names[id(parameter)] = max(names.get(id(parameter), ""), name, key=lambda text: (len(text), text))
    return names
