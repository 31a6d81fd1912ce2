"""Batch normalisation over the samples of all ranks, differentiable to any order.

Every exchange has one name and one length, and says which layer it is for. So a rank that has no samples, and
never runs the model, can still answer with zeros and keep its running statistics up to date.

A layer is known by its tag, which is its place in `Engine.batch_norm_layers`, counted from 1. An exchange in a
backward pass has the negative of that tag.
"""

from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from hvdtrain.distributed.engine import Engine
from hvdtrain.runtime.errors import InputError

_HEADER_LENGTH = 2  # how many ranks are running the model, and the sum of their tags


class _Answer(NamedTuple):
    """What an exchange brings back."""

    running_ranks: int
    mean_tag: float  # over the running ranks, so it is a layer's tag if they are all in that layer
    sums: Tensor  # padded with zeros to the length for the widest layer


class _Moments(NamedTuple):
    """The number of samples on all ranks, and each feature's mean and biased variance over them."""

    samples: Tensor
    mean: Tensor
    variance: Tensor


def batch_norm_layers(model: nn.Module) -> dict[str, _BatchNorm]:
    """Return the model's batch normalisation layers by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}


def synchronise(engine: Engine, model: nn.Module) -> None:
    """Make the model's batch normalisation global. Its classes and its state_dict stay as they are."""
    for name, module in model.named_modules():
        if _has_custom_statistics(module):
            raise InputError(
                f"{name} ({type(module).__name__}) takes statistics over the batch in its own way, which cannot be "
                "made the same on several ranks. Use torch.nn.BatchNorm1d or LayerNorm, or train on one process."
            )
    for layer in batch_norm_layers(model).values():
        if not any(layer is known_layer for known_layer in engine.batch_norm_layers):
            engine.batch_norm_layers.append(layer)
            layer._hvdtrain_tag = len(engine.batch_norm_layers)  # type: ignore[assignment]
            layer.forward = MethodType(forward, layer)  # type: ignore[method-assign]


def wait_for_running_ranks(engine: Engine) -> None:
    """Answer the exchanges of ranks that are still in the model. All ranks call this once they have left it."""
    if not engine.batch_norm_layers:
        return
    while True:
        answer = _exchange(torch.zeros(0, dtype=torch.float64), tag=None)
        if answer.running_ranks == 0:
            return
        if answer.mean_tag > 0:
            layer = engine.batch_norm_layers[round(answer.mean_tag) - 1]
            _update_running_statistics(layer, _moments(layer, answer.sums))


def forward(layer: _BatchNorm, input: Tensor) -> Tensor:
    """Normalise as the layer would if it had all ranks' samples. A pickled layer looks this up by its name."""
    if not layer.training and layer.running_mean is not None:
        return type(layer).forward(layer, input)
    layer._check_input_dim(input)
    sample_axes = [0, *range(2, input.dim())]
    values = input.double()  # or the variance would drown in the square of the mean
    samples = values.new_full((1,), input.numel() // layer.num_features)
    local_sums = torch.cat([samples, values.sum(sample_axes), values.square().sum(sample_axes)])
    if _has_stand_in():
        local_sums = 0 * local_sums
    moments = _moments(layer, _SumOverRanks.apply(local_sums, layer._hvdtrain_tag))
    _update_running_statistics(layer, moments)

    feature_shape = [-1] + [1] * (input.dim() - 2)
    centred = values - moments.mean.view(feature_shape)
    output = (centred * (moments.variance + layer.eps).rsqrt().view(feature_shape)).to(input.dtype)
    if layer.weight is not None:
        output = output * layer.weight.view(feature_shape)
    if layer.bias is not None:
        output = output + layer.bias.view(feature_shape)
    return output


def _has_stand_in() -> bool:
    """Return whether this rank's batch only stands in for an empty share, and so must not count."""
    share = Engine.current.share if Engine.current else None
    return share is not None and share.is_empty


class _SumOverRanks(torch.autograd.Function):
    """A sum over the ranks. Its derivative is another one, tagged as negative."""

    @staticmethod
    def forward(context: Any, values: Tensor, tag: int) -> Tensor:
        context.tag = tag
        answer = _exchange(values, tag)
        if answer.mean_tag != tag:
            raise InputError(
                "The ranks reached different batch normalisation layers at the same time. Whether such a layer runs "
                "must not depend on the data."
            )
        return answer.sums[: len(values)].to(values.device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, -abs(context.tag)), None


def _exchange(values: Tensor, tag: int | None) -> _Answer:
    """Sum `values` over the ranks, in host memory. A rank that is not running the model has no tag."""
    engine = Engine.current  # a layer cannot hold it, since users copy and pickle their models
    assert engine is not None
    most_features = max(layer.num_features for layer in engine.batch_norm_layers)
    message = torch.zeros(_HEADER_LENGTH + 1 + 2 * most_features, dtype=torch.float64)
    if tag is not None:
        message[:_HEADER_LENGTH] = torch.tensor([1, tag])
    message[_HEADER_LENGTH : _HEADER_LENGTH + len(values)] = values
    sums = engine.sum(message, "hvdtrain.batchnorm")
    running_ranks, tag_sum = sums[:_HEADER_LENGTH].tolist()
    return _Answer(round(running_ranks), tag_sum / max(1, running_ranks), sums[_HEADER_LENGTH:])


def _moments(layer: _BatchNorm, sums: Tensor) -> _Moments:
    """Work out the moments from the number of samples, the features' sums and the sums of their squares, in a row."""
    features = layer.num_features
    samples = sums[0].detach()
    divisor = samples.clamp(min=1)
    mean = sums[1 : 1 + features] / divisor
    mean_square = sums[1 + features : 1 + 2 * features] / divisor
    return _Moments(samples, mean, (mean_square - mean.square()).clamp(min=0))


@torch.no_grad()
def _update_running_statistics(layer: _BatchNorm, moments: _Moments) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    layer.num_batches_tracked += 1
    if moments.samples > 1:
        momentum = 1 / float(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
        unbiased_variance = moments.variance * moments.samples / (moments.samples - 1)
        layer.running_mean.lerp_(moments.mean.to(layer.running_mean), momentum)
        layer.running_var.lerp_(unbiased_variance.to(layer.running_var), momentum)


def _has_custom_statistics(module: nn.Module) -> bool:
    """Return whether the module takes statistics over the batch in a way that `forward` does not reproduce."""
    if isinstance(module, _BatchNorm):
        return type(module).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    if isinstance(module, _InstanceNorm):
        return module.track_running_stats
    if batch_norm_layers(module) or "Frozen" in type(module).__name__:
        return False
    return hasattr(module, "running_mean")
