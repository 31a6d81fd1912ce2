"""The loss: for each target, a weighted sum over its labels divided by their count in the global batch.

The divisor is global and known from the index, so the shares of all ranks and micro-batches simply add up.
"""

import torch
from torch import Tensor

from hvdtrain.config.schema import LossConfig
from hvdtrain.data.batches import Batch
from hvdtrain.data.store.prepared import FrameSet
from hvdtrain.models.potential import Prediction
from hvdtrain.targets import TARGETS


class Loss:
    """The penalty of an error, and the weight of each target."""

    def __init__(self, config: LossConfig) -> None:
        self.weights = config.weights
        self._kind = config.kind
        self._huber_delta = config.huber_delta

    def factors(self, frames: FrameSet) -> dict[str, float]:
        """What each target's sum of penalties is multiplied by, if `frames` are the global batch."""
        return {target.name: self.weights[target.name] / max(frames.label_count(target), 1) for target in TARGETS}

    def penalties(self, errors: Tensor) -> Tensor:
        """The penalty of each error, without any weight."""
        if self._kind == "huber":
            return torch.nn.functional.huber_loss(errors, torch.zeros_like(errors), "none", self._huber_delta)
        return errors.square() if self._kind == "mse" else errors.abs()

    def slopes(self, errors: Tensor, batch: Batch) -> Tensor:
        """The loss's derivative with respect to each error. A step needs no more, and autograd takes longer."""
        if self._kind == "huber":
            slopes = errors.clamp(-self._huber_delta, self._huber_delta)
        elif self._kind == "mse":
            slopes = 2 * errors
        else:
            slopes = errors.sign()
        return slopes * batch.loss_weights


def prediction_errors(prediction: Prediction, batch: Batch) -> Tensor:
    """Prediction minus label, in float64 and in the order of `batch.labels`."""
    parts = []
    for target in batch.targets:
        values = prediction[target.name]
        if target.extensive:
            values = values.view(len(batch.atoms), -1) / batch.atoms[:, None]
        parts.append(values.flatten())
    return torch.cat(parts) - batch.labels
