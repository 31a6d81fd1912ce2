"""Finding dropout, whose random masks would depend on how a batch is divided."""

from torch import nn


def dropout_layers(model: nn.Module) -> list[str]:
    """Return the names of the layers that drop something."""
    return [name for name, module in model.named_modules() if _dropout_rate(module)]


def _dropout_rate(module: nn.Module) -> float:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return module.dropout
    return 0.0
