"""Turning what each rank logs for its share of a batch into the value of the whole batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Logged = dict[str, Any]  # the arguments of one call of `LightningModule.log`, by their names


class Report(NamedTuple):
    """What one rank has logged under one name."""

    arguments: Logged
    samples: int  # in its share
    guessed_size: int  # what Lightning would take for the batch_size


class Merger:
    """Gives the arguments with which one process would have logged.

    A value is taken to be a mean over the share, unless its `reduce_fx` says otherwise.
    A `batch_size` counts something in the share, unless it looks like a constant.
    """

    def __init__(self) -> None:
        self._names_with_constant_size: set[str] = set()

    def merged(self, reports: Sequence[Report], is_gathered: bool, constant_sizes: Sequence[int | None]) -> Logged:
        """`reports` are those of one name, from the ranks with samples."""
        arguments = reports[0].arguments
        values = torch.stack([report.arguments["value"].reshape(()).cpu() for report in reports])
        weights = [report.samples for report in reports]
        sizes = [report.arguments["batch_size"] for report in reports]
        if sizes[0] is None:
            batch_size = sum(report.guessed_size for report in reports)
        elif len(set(sizes)) == 1 and sizes[0] in constant_sizes and self._is_no_count(reports[0]):
            batch_size = sizes[0]
        else:
            batch_size = sum(sizes)
            weights = sizes
        reduction = arguments["reduce_fx"]
        if reduction == "sum" and is_gathered and torch.allclose(values, values[0], atol=0):
            reduction = "mean"  # each rank has the whole batch's sum
        return arguments | {"value": _reduced(values, weights, reduction), "batch_size": batch_size, "sync_dist": False}

    def _is_no_count(self, report: Report) -> bool:
        """With one sample in every share, a size of 1 could be either, so earlier batches decide."""
        name = report.arguments["name"]
        if report.arguments["batch_size"] != report.samples:
            self._names_with_constant_size.add(name)
        return name in self._names_with_constant_size


def _reduced(values: Tensor, weights: Sequence[int], reduction: str) -> Tensor:
    if reduction in ("min", "max", "sum"):
        return getattr(values, reduction)()
    if (values == values[0]).all():  # a mean could round it
        return values[0]
    if not values.is_floating_point():
        values = values.to(torch.get_default_dtype())
    return values @ values.new_tensor(weights) / sum(weights)


def as_plain_values(arguments: Mapping[str, Any]) -> Logged:
    """Return the arguments in a form that can travel to the other ranks."""
    reduce_fx = arguments["reduce_fx"]
    batch_size = arguments["batch_size"]
    return dict(arguments) | {
        "value": torch.as_tensor(arguments["value"]).detach(),
        "reduce_fx": reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx.__name__,
        "batch_size": None if batch_size is None else int(batch_size),
        "sync_dist_group": None,
    }
