"""Running a module's step on this rank's share of a batch, so that it returns and logs what one process would."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from hvdtrain.distributed.horovod_ranks import HorovodRanks
from hvdtrain.distributed.mixin.horovod_mixin import HorovodMixin
from hvdtrain.distributed.mixin.shared_loader import Share
from hvdtrain.lightning import logged_values
from hvdtrain.lightning.adapters import Adapter
from hvdtrain.lightning.logged_values import Logged, Merger, Report
from hvdtrain.lightning.metrics import Metrics
from hvdtrain.lightning.packages import package_of
from hvdtrain.runtime.agreement import require_equal
from hvdtrain.runtime.errors import InputError

Step = Callable[[Any], Any]  # from a batch to the output of training_step, validation_step or test_step


class Outcome(NamedTuple):
    """A step's output, and the calls of `log` that are still to be made."""

    output: Any
    logged: list[Logged]


class SharedSteps:
    """The steps of one LightningModule on several ranks."""

    def __init__(self, module: Any, mixin: HorovodMixin, ranks: HorovodRanks, adapter: Adapter) -> None:
        self.module = module
        self.ranks = ranks
        self.metrics = Metrics(module, ranks)
        self._mixin = mixin
        self._adapter = adapter
        self._merger = Merger()
        self._log_signature = inspect.signature(package_of(module).LightningModule.log)
        self._places = [_owner_and_name(module, place) for place in adapter.places]

    def run(self, step: Step, batch: Any, share: Share, is_training: bool, logs_directly: bool = True) -> Outcome:
        """Take the step. Metrics that it logs as objects are passed on to Lightning if it `logs_directly`."""
        before_stand_in = self.metrics.saved() if share.is_empty else None
        self.metrics.before_step()
        with self._gathering(), self._noting_logs(logs_directly) as logged:
            output = step(batch)
        if len(share.by_rank) == 1:  # a trial on the whole batch
            return Outcome(output, self._merged_logs([{"logged": logged, "size": 1}], share, is_gathered=False))

        is_gathered = share.was_gathered
        report: dict[str, Any] = {
            "logged": logged,
            "size": self._guessed_size(batch) if logged else 1,
            "metrics": self.metrics.summaries(),
            "facts": self._facts(is_gathered),
        }
        reports = self.ranks.gather_state(report)
        cure = "Their decisions must not depend on one rank's share alone, so log what they follow from within a step."
        require_equal([of_rank["facts"] for of_rank in reports], cure)
        self.metrics.after_step([of_rank["metrics"] for of_rank in reports], is_gathered, before_stand_in)
        if is_training and not is_gathered:
            output = self._with_mean_loss(output, share)
        share.was_gathered = True
        return Outcome(output, self._merged_logs(reports, share, is_gathered))

    def _merged_logs(self, reports: list[dict[str, Any]], share: Share, is_gathered: bool) -> list[Logged]:
        by_name = defaultdict(list)
        for of_rank, samples in zip(reports, share.counts, strict=True):
            if samples:
                for arguments in of_rank["logged"]:
                    by_name[arguments["name"]].append(Report(arguments, samples, of_rank["size"]))
        constant_sizes = [1, sum(share.counts), share.loader.batch_size]
        return [self._merger.merged(of_name, is_gathered, constant_sizes) for of_name in by_name.values()]

    def _facts(self, is_gathered: bool) -> dict[str, Any]:
        rates = [float(group["lr"]) for optimizer in self.module.trainer.optimizers for group in optimizer.param_groups]
        return {"the learning rate": rates, "whether the step gathers its batch": is_gathered}

    def _with_mean_loss(self, output: Any, share: Share) -> Any:
        """Replace the mean over this rank's samples by the mean over the batch."""
        loss = loss_of(output)
        losses = self._mixin.gather_batch(loss.reshape(1))
        counts = losses.new_tensor([count for count in share.counts if count])
        mean = (losses * counts).sum() / counts.sum()
        return {**output, "loss": mean} if isinstance(output, Mapping) else mean

    def _guessed_size(self, batch: Any) -> int:
        """What Lightning takes for the size of a batch. It is asked here even if it does not need to know."""
        package = package_of(self.module)
        with warnings.catch_warnings(action="ignore"), suppress(package.utilities.exceptions.MisconfigurationException):
            return package.utilities.data.extract_batch_size(batch)
        return 1

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        """Gather the arguments at the adapter's places. Only a step sees this, so no checkpoint holds any of it."""

        def gathering(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*arguments: Any, **keywords: Any) -> Any:
                arguments, keywords = self._adapter.gather(self._mixin, arguments, keywords)
                return function(*arguments, **keywords)

            return call

        with ExitStack() as stack:
            for owner, name in self._places:
                stack.enter_context(mock.patch.object(owner, name, gathering(getattr(owner, name))))
            yield

    @contextmanager
    def _noting_logs(self, logs_directly: bool) -> Iterator[list[Logged]]:
        logged: list[Logged] = []
        real_log = self.module.log

        def log(*arguments: Any, **keywords: Any) -> None:
            call = self._log_signature.bind(self.module, *arguments, **keywords)
            call.apply_defaults()
            del call.arguments["self"]
            value = call.arguments["value"]
            is_number = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
            if is_number and not call.arguments["rank_zero_only"]:
                logged.append(logged_values.as_plain_values(call.arguments))
            elif logs_directly or not (is_number or isinstance(value, Metric)):  # Lightning refuses the rest
                real_log(*arguments, **keywords)

        with mock.patch.object(self.module, "log", log):
            yield logged


def loss_of(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, torch.Tensor):
        raise InputError("On several ranks, training_step must return a loss for every batch. Do not skip a batch.")
    return loss


def _owner_and_name(module: nn.Module, place: str) -> tuple[Any, str]:
    """Return the object and the attribute that are called at a dotted name. For a submodule, that is its `forward`."""
    owner: Any = None
    found: Any = module
    for name in place.split("."):
        owner, found = found, getattr(found, name, None)
    if not callable(found):
        raise InputError(f"gather names {place!r}, but {type(module).__name__} has no such method or submodule.")
    return (found, "forward") if isinstance(found, nn.Module) else (owner, name)
