"""Adam and AdamW over the flat weights, on torch's fused kernel."""

import torch
from torch import Tensor
from torch.optim.adam import adam

from hvdtrain.training.optim.optimizer import Optimizer
from hvdtrain.training.optim.weights import FlatWeights


class Adam(Optimizer):
    """Adam with its usual constants. With `decoupled` weight decay, it is AdamW."""

    def __init__(self, weights: FlatWeights, weight_decay: float, decoupled: bool) -> None:
        super().__init__(weights, weight_decay)
        self._decoupled = decoupled

    def step(self, gradient: Tensor, learning_rate: float) -> None:
        if not self._state:
            self._state = {
                "step": torch.zeros((), dtype=torch.float32, device=self._flat.device),
                "exp_avg": torch.zeros_like(self._flat),
                "exp_avg_sq": torch.zeros_like(self._flat),
            }
        adam(
            params=[self._flat],
            grads=[gradient],
            exp_avgs=[self._state["exp_avg"]],
            exp_avg_sqs=[self._state["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[self._state["step"]],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            weight_decay=self._weight_decay,
            decoupled_weight_decay=self._decoupled,
            eps=1e-8,
            maximize=False,
        )
