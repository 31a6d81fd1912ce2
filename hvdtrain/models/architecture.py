"""What the trainer needs to know of a kind of network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from pydantic import ValidationError
from torch import nn

from hvdtrain.config.schema import Section
from hvdtrain.runtime.errors import InputError

S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class NetworkPlan:
    """All that an architecture is told about the network that it is to build."""

    name: str
    elements: list[str]
    cutoff: float
    dtype: torch.dtype
    settings: dict[str, Any]  # its options, its `shape_keys` and `average_neighbours`
    outputs: list[str]  # the targets that it must give beside the energy
    heads: int
    stored_shapes: dict[str, list[int]]  # of a MACE that began as mace-torch's module
    for_loading: bool  # whether it is about to be given stored weights


class Architecture(Protocol):
    """A new one inherits this, and gets a line in `recipe.ARCHITECTURES`."""

    shape_keys: tuple[str, ...] = ()
    """The keys of `model` that it follows. They join its settings, with `average_neighbours`."""
    defaults: Mapping[str, Any] = {}
    """By dotted config key, where they differ from the schema's."""
    has_heads: bool = False
    """Whether its networks follow `plan.heads` and `graph.atom_heads`."""
    runs_users_code: bool = False
    builds_on_meta: bool = False
    """Whether it can be built on torch's meta device, which gives its size without taking the memory."""

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`model.options`, checked and with their defaults."""

    def build(self, plan: NetworkPlan) -> nn.Module:
        """A network whose `forward(graph)` gives one energy per atom or, with `plan.outputs`, a mapping of those and
        `energy`. It declares whatever else it can do by inheriting `Abilities`."""


def checked_options(kind: type[S], name: str, given: Mapping[str, Any]) -> S:
    try:
        return kind(**{str(key): value for key, value in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        key, rule = problem["loc"][0], problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if problem["type"] == "extra_forbidden":
            raise InputError(
                f"model.options of {name} has no {key!r:.80}. Valid: {', '.join(kind.model_fields)}."
            ) from None
        raise InputError(f"model.options.{key} {rule}, but is {given[str(key)]!r:.200}.") from None
