"""The strategy, as Lightning's Trainer calls it."""

import os
import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hvdtrain.distributed.devices import DeviceChoice
from hvdtrain.distributed.dropout import dropout_layers
from hvdtrain.distributed.engine import DEFAULT_TIMEOUT
from hvdtrain.distributed.horovod_ranks import HorovodRanks
from hvdtrain.distributed.launchers import is_one_of_several
from hvdtrain.distributed.mixin.horovod_mixin import HorovodMixin
from hvdtrain.distributed.mixin.shared_loader import Cost
from hvdtrain.lightning.adapters import Adapter, adapter_for
from hvdtrain.lightning.packages import PACKAGES, EitherStrategy, package_of
from hvdtrain.lightning.steps import SharedSteps
from hvdtrain.lightning.trial import Trials
from hvdtrain.runtime.errors import InputError


class HorovodStrategy(EitherStrategy):
    """Shares out each batch of a module's own loaders, so that any number of ranks gives the result of one process.

    Without arguments, it serves nequip, SchNetPack, and any module whose loss is one mean over the samples. For other
    modules, `gather` names the methods or submodules that take the predictions and the labels. `cost` gives the work
    for a sample of the dataset, such as its number of edges. Ranks wait `timeout` seconds for each other.
    """

    strategy_name = "hvdtrain"
    parallel_devices: list[torch.device] | None = None  # the Trainer fills this in from its `devices`

    def __init__(
        self, gather: str | Sequence[str] = (), cost: Cost | None = None, timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        super().__init__()
        self._places = [gather] if isinstance(gather, str) else list(gather)
        self._cost = cost
        self._timeout = timeout
        self._adapter = Adapter()
        self._ranks: HorovodRanks | None = None  # None in a lone process, which works as under any other strategy
        self._steps: SharedSteps | None = None
        self._trials: Trials | None = None

    def gather_batch(self, values: Any, frame_indices: Collection[str] = ()) -> Any:
        """`HorovodMixin.gather_batch`, for a step that gathers by itself."""
        return self._mixin.gather_batch(values, frame_indices)

    def set_world_ranks(self) -> None:
        """Meet the other ranks. The Trainer's constructor calls this once it has chosen an accelerator."""
        self._mixin = HorovodMixin.on(self._device_choice(), self._timeout)
        self._ranks = self._mixin.horovod_ranks
        self.global_rank = self._mixin.rank
        self.world_size = self._mixin.world_size
        self.local_rank = self._ranks.engine.local_rank if self._ranks else 0
        self.node_rank = self._ranks.engine.hvd.cross_rank() if self._ranks else 0
        for package in PACKAGES:
            package.utilities.rank_zero_only.rank = self.global_rank

    def _device_choice(self) -> DeviceChoice:
        devices = self.parallel_devices or []
        if not devices or devices[0].type == "cpu":
            return "cpu"
        if devices[0].type != "cuda":
            raise InputError(f"HorovodStrategy runs on CPUs and CUDA GPUs, not on {devices[0].type}. Use one of those.")
        if len(devices) == 1 and is_one_of_several():  # a config for one process, whose ranks now take one GPU each
            return "cuda"
        return [device.index for device in devices]

    @property
    def root_device(self) -> torch.device:
        return self._mixin.local_device

    @property
    def is_global_zero(self) -> bool:
        return self._mixin.is_writer

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def setup_environment(self) -> None:
        """Give all ranks rank 0's random numbers, so that a data module splits its data alike without a seed."""
        super().setup_environment()
        if self._ranks:
            of_torch, of_numpy, of_python = self._ranks.broadcast(_random_states())
            torch.set_rng_state(of_torch)
            np.random.set_state(of_numpy)
            random.setstate(of_python)
            adapter = adapter_for(self.lightning_module, self.lightning_module.trainer)
            self._adapter = replace(adapter, places=self._places or adapter.places, cost=self._cost or adapter.cost)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if self._ranks is None:
            return
        module = self.lightning_module
        if trainer.state.fn == "fit":
            _refuse_what_cannot_be_exact(module, trainer)
        self._mixin.distribute(module, *self.optimizers)
        self._steps = SharedSteps(module, self._mixin, self._ranks, self._adapter)
        self._trials = Trials(self._steps, self._prepared)

    def teardown(self) -> None:
        if self._steps is not None:
            self._steps.metrics.release()
            if self.lightning_module.trainer.state.fn == "test":
                self._adapter.after_testing(self._mixin)
        self._steps = self._trials = None
        super().teardown()

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._ranks is None:
            return dataloader
        if self.lightning_module.trainer.predicting:
            raise InputError("Each rank would predict only a part of the data. Call predict in a single process.")
        return self._mixin.share_batches(dataloader, self._adapter.cost)

    def on_train_start(self) -> None:
        loaders = self.lightning_module.trainer.train_dataloader
        if self._ranks and not isinstance(loaders, torch.utils.data.DataLoader):
            raise InputError("HorovodStrategy shares out one training loader. Join the data with a ConcatDataset.")

    def training_step(self, *arguments: Any) -> Any:
        return self._step("training_step", *arguments)

    def validation_step(self, *arguments: Any) -> Any:
        return self._step("validation_step", *arguments)

    def test_step(self, *arguments: Any) -> Any:
        return self._step("test_step", *arguments)

    def _step(self, name: str, batch: Any, *other_arguments: Any) -> Any:
        def step(samples: Any) -> Any:
            return getattr(EitherStrategy, name)(self, samples, *other_arguments)

        if self._steps is None or self._trials is None:
            return step(batch)
        share = self._steps.ranks.engine.share
        if share is None:
            raise InputError(f"{name} must take a batch from a loader that has a length, and not a dataloader_iter.")
        share.was_gathered = False  # an optimizer may take the same step again
        self._trials.try_if_due(name, step, batch, share)
        outcome = self._steps.run(step, batch, share, is_training=name == "training_step")
        for arguments in outcome.logged:
            self.lightning_module.log(**arguments)
        return outcome.output

    def _prepared(self, batch: Any) -> Any:
        batch = self.precision_plugin.convert_input(batch)
        return self.batch_to_device(self.lightning_module._on_before_batch_transfer(batch))

    def barrier(self, name: str | None = None) -> None:
        if name == "pre_setup" and self.is_global_zero:
            self._adapter.before_setup(self.lightning_module.trainer)
        self._mixin.gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._ranks is None:
            return obj
        sent = os.fspath(obj) if isinstance(obj, os.PathLike) else obj
        return self._ranks.gather_state(sent if self.global_rank == src else None, time_limit=False)[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._ranks is None:
            return tensor
        if sync_grads:
            raise InputError("Use self.trainer.strategy.gather_batch in place of all_gather with sync_grads.")
        return torch.stack(self._ranks.gather_state(tensor))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._ranks is None or not isinstance(tensor, Tensor):
            return tensor
        values = self.all_gather(tensor)
        operation = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        if operation in ("mean", "avg"):
            return values.sum(0) / len(values)
        return getattr(values, {"sum": "sum", "min": "amin", "max": "amax"}[operation])(0)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        decisions = self._mixin.gather(bool(decision))
        return False not in decisions if all else True in decisions

    # These three check the classes of their arguments, so they must come from the module's own package.

    def setup_optimizers(self, trainer: Any) -> None:
        self._own_base().setup_optimizers(self, trainer)

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> Any:
        return self._own_base().optimizer_step(self, *arguments, **keywords)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self._optimizers

    @optimizers.setter
    def optimizers(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self._own_base().optimizers.fset(self, optimizers)

    def _own_base(self) -> Any:
        return package_of(self.lightning_module).strategies.Strategy


def _random_states() -> tuple[Any, Any, Any]:
    name, keys, *others = np.random.get_state()
    return torch.get_rng_state(), (name, np.asarray(keys).tolist(), *others), random.getstate()


def _refuse_what_cannot_be_exact(module: Any, trainer: Any) -> None:
    if not module.automatic_optimization:
        raise InputError(
            "HorovodStrategy cannot follow manual optimisation. Use automatic optimisation, or write the loop with "
            "hvdtrain.HorovodMixin."
        )
    with_dropout = dropout_layers(module)
    if with_dropout:
        raise InputError(
            f"The model has dropout in {with_dropout[0]}. Its random masks would change with the number of ranks, and "
            "so would the result. Set its rate to 0."
        )
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        raise InputError("The ranks' clocks differ, so val_check_interval cannot be a time. Give a number of batches.")
