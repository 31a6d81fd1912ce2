"""The loss: for each quantity, a weighted sum over its labels divided by their count in the global batch.

The divisor is global and known from the index, so the shares of all ranks and micro-batches simply add up.
"""

import numpy as np
import torch
from torch import Tensor

from hvdtrain.config.schema import LossConfig
from hvdtrain.data.batches import Batch
from hvdtrain.data.frames import QUANTITIES
from hvdtrain.models.potential import Prediction


class Loss:
    def __init__(self, config: LossConfig) -> None:
        self._config = config
        self._weights = np.array([getattr(config, quantity) for quantity in QUANTITIES])

    def factors(self, label_counts: np.ndarray) -> np.ndarray:
        """What each quantity's sum of penalties is multiplied by."""
        return self._weights / np.maximum(label_counts, 1)

    def penalties(self, errors: Tensor) -> Tensor:
        if self._config.kind == "huber":
            zeros = torch.zeros_like(errors)
            return torch.nn.functional.huber_loss(errors, zeros, "none", self._config.huber_delta)
        return errors.square() if self._config.kind == "mse" else errors.abs()

    def __call__(self, errors: Tensor, batch: Batch) -> Tensor:
        return self.penalties(errors) @ batch.loss_weights


def prediction_errors(prediction: Prediction, batch: Batch) -> Tensor:
    """Prediction minus label, in float64 and in the order of `batch.targets`."""
    parts = [prediction.energy / batch.atoms, prediction.forces.flatten()]
    if prediction.stress is not None:
        parts.append(prediction.stress.flatten())
    return torch.cat(parts) - batch.targets
