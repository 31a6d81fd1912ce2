"""Choosing the optimizer, and naming its state for a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hvdtrain.config.schema import OptimizerConfig
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.optim.muon import Muon
from hvdtrain.training.optim.soap import Soap
from hvdtrain.training.optim.weights import FlatWeights


def build_optimizer(config: OptimizerConfig, weights: FlatWeights, ranks: Ranks) -> torch.optim.Optimizer:
    if config.name == "soap":
        return Soap(weights, config.lr, config.weight_decay, ranks)
    if config.name == "muon":
        return Muon(weights, config.lr, config.weight_decay)
    adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[config.name]
    return adam([weights.flat], lr=config.lr, weight_decay=config.weight_decay, fused=True)


def named_state(optimizer: torch.optim.Optimizer, weights: FlatWeights) -> dict[str, Any]:
    """The optimizer's state by parameter name, so that a checkpoint does not depend on their order."""
    named = {}
    for name, value in optimizer.state.get(weights.flat, {}).items():
        is_per_weight = isinstance(value, Tensor) and value.dim() > 0
        named[name] = weights.split(value) if is_per_weight else value
    return named


def load_named_state(optimizer: torch.optim.Optimizer, weights: FlatWeights, state: Mapping[str, Any]) -> None:
    """The reverse of `named_state`."""
    flat = {name: weights.join(value) if isinstance(value, dict) else value for name, value in state.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: flat} if flat else {}})
