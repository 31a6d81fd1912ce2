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
    def __init__(self, config: LossConfig) -> None:
        self._config, self.weights = config, config.weights

    def factors(self, frames: FrameSet) -> dict[str, float]:
        """What each target's sum of penalties is multiplied by, if `frames` are the global batch."""
        return {target.name: self.weights[target.name] / max(frames.label_count(target), 1) for target in TARGETS}

    def penalties(self, errors: Tensor) -> Tensor:
        if self._config.kind == "huber":
            zeros = torch.zeros_like(errors)
            return torch.nn.functional.huber_loss(errors, zeros, "none", self._config.huber_delta)
        return errors.square() if self._config.kind == "mse" else errors.abs()

    def slopes(self, errors: Tensor, batch: Batch) -> Tensor:
        """The loss's derivative with respect to each error. A step needs no more, and autograd takes longer."""
        if self._config.kind == "huber":
            return errors.clamp(-self._config.huber_delta, self._config.huber_delta) * batch.loss_weights
        return (2 * errors if self._config.kind == "mse" else errors.sign()) * batch.loss_weights


def prediction_errors(prediction: Prediction, batch: Batch) -> Tensor:
    """Prediction minus label, in float64 and in the order of `batch.labels`."""
    parts = []
    for target in batch.targets:
        values = prediction[target.name]
        parts.append(
            (values.view(len(batch.atoms), -1) / batch.atoms[:, None] if target.extensive else values).flatten()
        )
    return torch.cat(parts) - batch.labels
