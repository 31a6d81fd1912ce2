"""The update of a model's weights from their gradient, of which each rank does a share."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.config.schema import Config, OptimizerConfig
from hvdtrain.runtime.ranks import Ranks
from hvdtrain.training.optim.adam import Adam
from hvdtrain.training.optim.blocks import Blocks, cut, in_stacking_order
from hvdtrain.training.optim.muon import Muon
from hvdtrain.training.optim.recording import RecordedWork
from hvdtrain.training.optim.shard import Shard
from hvdtrain.training.optim.soap import Soap
from hvdtrain.training.optim.weights import FlatWeights

_OPTIMIZERS: dict[str, type[Adam]] = {"adam": Adam, "adamw": Adam, "muon": Muon, "soap": Soap}
_LARGEST_NEVER_CUT = 32_768  # entries
_SMALLEST_RMS = 0.01  # of a tensor whose steps are relative, or one of zeros could never learn


class Update:
    """Clips the gradient, steps the optimizer and averages the weights, each for this rank's shard alone.

    All ranks make the same calls, since the shards are then put together.
    """

    def __init__(self, parameters: Iterable[tuple[str, nn.Parameter]], config: Config, ranks: Ranks) -> None:
        """The parameters must be on their device already. Those that are trained become views of `weights.flat`."""
        self._config = config.optimizer
        decay = self._config.weight_decay
        self._coupled_decay, self._decoupled_decay = (decay, 0.0) if self._config.name == "adam" else (0.0, decay)
        self._is_penalised = bool(self._coupled_decay or self._config.ridge)
        self._clip_norm = config.training.clip_norm
        self._ema_decay = config.training.ema_decay or 0.0
        shard = self._shard = _shard_of(dict(parameters), config.optimizer, ranks)
        self.weights = shard.all_weights
        self._optimizer = _OPTIMIZERS[config.optimizer.name](shard, config.optimizer)
        self._steps = 0
        self._average = shard.weights.clone()
        self._is_free: Tensor | None = None
        if config.optimizer.relative:
            self._tensor_of_entry = shard.part_of(self.weights.tensor_of_entry())
        # A recorded step reads its inputs from these.
        self._gradient = shard.zeros()
        self._numbers = shard.weights.new_zeros(6)
        self._recorded = RecordedWork(shard.weights.device, self._changed_tensors)

    def hold(self, is_held: Mapping[str, Tensor]) -> None:
        """Keep the entries that are marked in these tensors, by name, as they are."""
        is_free = torch.ones_like(self.weights.flat)
        for name, view in self.weights.split(is_free).items():
            if name in is_held:
                view.masked_fill_(is_held[name], 0)
        self._is_free = self._shard.part_of(is_free)

    def apply(self, gradient: Tensor, norm: float, learning_rate: float, penalty: float = 0.0) -> None:
        """Take one step, from the whole flat gradient and its norm. `penalty` is that of half a squared weight."""
        self._steps += 1
        clipping = 1.0
        if self._clip_norm is not None and norm > self._clip_norm:
            clipping = self._clip_norm / norm
        # The average has a short memory at first, so that the random starting weights fade quickly.
        ema_decay = min(self._ema_decay, (1 + self._steps) / (10 + self._steps))
        shrinkage = learning_rate * self._decoupled_decay
        penalty += self._coupled_decay
        numbers = [learning_rate, shrinkage, 1 - ema_decay, penalty, *self._optimizer.corrections(self._steps)]

        if len(self._gradient):
            torch.mul(self._shard.part_of(gradient), clipping, out=self._gradient)
            self._numbers.copy_(torch.tensor(numbers, dtype=gradient.dtype, device="cpu"), non_blocking=True)
            refreshes = self._optimizer.refreshes_after(self._steps)
            self._recorded.run(partial(self._step, refreshes), key=refreshes)
        self._shard.publish()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """A context inside which the model's weights are their moving average."""
        flat = self.weights.flat.detach()
        current = flat.clone()
        flat.copy_(self._shard.joined(self._average))
        try:
            yield
        finally:
            flat.copy_(current)

    def state_dict(self) -> dict[str, Any]:
        """The state of all shards. It does not depend on the number of ranks."""
        ema = {"average": self.weights.split(self._shard.joined(self._average)), "updates": self._steps}
        return {"ema": ema, "optimizer": {"step": self._steps, **self._optimizer.state_dict()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average.copy_(self._shard.part_of(self.weights.join(state["ema"]["average"])))
        self._steps = state["ema"]["updates"]
        if state["optimizer"]:  # earlier releases stored nothing before the first step
            self._optimizer.load_state_dict(state["optimizer"])

    def _step(self, refreshes: bool) -> None:
        weights = self._shard.weights
        learning_rate, shrinkage, share_of_average, penalty = self._numbers[:4]
        if self._is_penalised:
            self._gradient.addcmul_(weights, penalty)
        decrease = self._optimizer.direction(self._gradient, self._numbers[4:])
        decrease.mul_(learning_rate).addcmul_(weights, shrinkage)
        if self._config.relative:
            sizes = self.weights.root_mean_squares().clamp(min=_SMALLEST_RMS)
            decrease.mul_(sizes.index_select(0, self._tensor_of_entry))
        if self._is_free is not None:
            decrease.mul_(self._is_free)
        weights.sub_(decrease)
        self._average.lerp_(weights, share_of_average)
        if refreshes:
            self._optimizer.refresh()

    def _changed_tensors(self) -> list[Tensor]:
        return [self._shard.weights, self._gradient, self._average, *self._optimizer.tensors()]


def _shard_of(parameters: Mapping[str, nn.Parameter], config: OptimizerConfig, ranks: Ranks) -> Shard:
    """Lay the trainable parameters end to end as the optimizer's blocks, and give this rank its share of those."""
    optimizer = _OPTIMIZERS[config.name]
    axes = {name: optimizer.axes_of(name, tensor.shape) for name, tensor in parameters.items() if tensor.requires_grad}
    names = in_stacking_order(axes)
    weights = FlatWeights({name: parameters[name] for name in names})
    largest = max(len(weights.flat) // config.blocks, _LARGEST_NEVER_CUT)
    blocks = [block for name in names for block in cut(parameters[name].numel(), axes[name], largest)]
    return Shard(weights, Blocks(blocks, ranks.size, lambda length: 2 * length**3 / config.refresh_every), ranks)
