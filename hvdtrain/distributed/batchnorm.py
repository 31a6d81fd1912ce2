"""Batch normalisation over the samples of all ranks, differentiable to any order.

Every exchange has one name and one length, and says which layer it is for. So a rank that has no samples, and
never runs the model, can still answer with zeros and keep its running statistics up to date.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from hvdtrain.distributed.engine import Engine
from hvdtrain.runtime.errors import InputError

_HEADER = 2  # how many ranks are running the model, and the sum of their layer tags


def batch_norm_layers(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


def synchronise(engine: Engine, model: nn.Module) -> None:
    """Make the model's batch normalisation global. Its classes and its state_dict stay as they are."""
    for name, module in model.named_modules():
        if _keeps_statistics_of_its_own(module):
            raise InputError(
                f"{name} ({type(module).__name__}) takes statistics over the batch in its own way, which cannot be "
                "made the same on several ranks. Use torch.nn.BatchNorm1d or LayerNorm, or train on one process."
            )
    for layer in batch_norm_layers(model).values():
        if not any(layer is known for known in engine.batch_norm_layers):
            engine.batch_norm_layers.append(layer)
            layer._hvdtrain_tag = len(engine.batch_norm_layers)  # type: ignore[assignment]
            layer.forward = MethodType(forward, layer)  # type: ignore[method-assign]


def wait_for_running_ranks(engine: Engine) -> None:
    """Answer the exchanges of ranks that are still in the model. All ranks call this once they have left it."""
    while engine.batch_norm_layers:
        running, tag, sums = _exchange(torch.zeros(0, dtype=torch.float64), tag=None)
        if not running:
            return
        if tag > 0:
            layer = engine.batch_norm_layers[round(tag) - 1]
            _track(layer, *_moments(layer, sums))


def forward(layer: _BatchNorm, input: Tensor) -> Tensor:
    if not layer.training and layer.running_mean is not None:
        return type(layer).forward(layer, input)
    layer._check_input_dim(input)
    others = [0, *range(2, input.dim())]
    wide = input.double()  # or the variance would drown in the square of the mean
    count = wide.new_full((1,), input.numel() // layer.num_features)
    own = torch.cat([count, wide.sum(others), wide.square().sum(others)])
    count, mean, variance = _moments(layer, _Sum.apply(own, layer._hvdtrain_tag))
    _track(layer, count, mean, variance)

    shape = [-1] + [1] * (input.dim() - 2)
    output = ((wide - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)).to(input.dtype)
    if layer.weight is not None:
        output = output * layer.weight.view(shape)
    return output if layer.bias is None else output + layer.bias.view(shape)


class _Sum(torch.autograd.Function):
    """A sum over the ranks. Its derivative is another one, tagged as negative."""

    @staticmethod
    def forward(context: Any, values: Tensor, tag: int) -> Tensor:
        context.tag = tag
        _, mean_tag, sums = _exchange(values, tag)
        if mean_tag != tag:
            raise InputError(
                "The ranks reached different batch normalisation layers at the same time. Whether such a layer runs "
                "must not depend on the data."
            )
        return sums[: len(values)].to(values.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, -abs(context.tag)), None


def _exchange(values: Tensor, tag: int | None) -> tuple[int, float, Tensor]:
    """Through host memory, which works with every build of Horovod."""
    engine = Engine.current  # a layer cannot hold it, since users copy and pickle their models
    assert engine is not None
    widest = max(layer.num_features for layer in engine.batch_norm_layers)
    message = torch.zeros(_HEADER + 1 + 2 * widest, dtype=torch.float64)
    message[:_HEADER] = torch.tensor([tag is not None, tag or 0])
    message[_HEADER : _HEADER + len(values)] = values
    sums = engine.sum(message, "hvdtrain.batchnorm")
    running, tags = sums[:_HEADER].tolist()
    return round(running), tags / max(1, running), sums[_HEADER:]


def _moments(layer: _BatchNorm, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count, size = sums[0].detach(), layer.num_features
    mean = sums[1 : 1 + size] / count.clamp(min=1)
    return count, mean, (sums[1 + size : 1 + 2 * size] / count.clamp(min=1) - mean.square()).clamp(min=0)


@torch.no_grad()
def _track(layer: _BatchNorm, count: Tensor, mean: Tensor, variance: Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    layer.num_batches_tracked += 1
    if count > 1:
        momentum = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
        layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), momentum)


def _keeps_statistics_of_its_own(module: nn.Module) -> bool:
    if isinstance(module, _BatchNorm):
        return type(module).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    if isinstance(module, _InstanceNorm):
        return module.track_running_stats
    return hasattr(module, "running_mean") and not batch_norm_layers(module) and "Frozen" not in type(module).__name__
