"""Short runs of the default model, watched from outside through torch's hook on all optimizers."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ase.io
import torch
from ase import Atoms
from torch.optim.optimizer import register_optimizer_step_post_hook

import hvdtrain

Config = dict[str, Any]


def configure(
    name: str, frames: Sequence[Atoms], device: str, kernels: str, dtype: str = "float32", **training: object
) -> Config:
    """A run in the folder `name`. It trains on stress too, so that every derivative is taken."""
    ase.io.write(f"{name}.xyz", frames)
    return {
        "output": name,
        "device": device,
        "dtype": dtype,
        "data": {"train": f"{name}.xyz", "validation": 0},
        "model": {"kernels": kernels},
        "loss": {"stress": 10.0},
        "training": training,
    }


def train(config: Config, after_step: Callable[[list[torch.Tensor]], object]) -> str:
    """Returns the state in which the run ends. `after_step` gets the parameters, which still have their gradients."""

    def hook(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if (devices := {parameter.device.type for parameter in parameters}) != {config["device"]}:
            raise RuntimeError(f"The run was to be on {config['device']}, but its weights are on {devices}.")
        after_step(parameters)

    with register_optimizer_step_post_hook(hook):
        return hvdtrain.train(config).state


def metrics(config: Config, field: str) -> list[Any]:
    lines = (Path(config["output"]) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)[field] for line in lines]
