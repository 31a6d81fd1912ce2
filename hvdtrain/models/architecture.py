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
    """A kind of network: the config keys that it follows, its defaults, and how it is built.

    A new one inherits this class, and gets a line in `recipe.ARCHITECTURES`.
    """

    shape_keys: tuple[str, ...] = ()
    """The keys of `model` that it follows. They join its settings, with `average_neighbours`."""
    defaults: Mapping[str, Any] = {}
    """The defaults that differ from the schema's, by dotted config key."""
    has_heads: bool = False
    """Whether its networks follow `plan.heads` and `graph.atom_heads`."""
    runs_users_code: bool = False
    builds_on_meta: bool = False
    """Whether it can be built on torch's meta device, which gives its size without taking the memory."""

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `model.options` after checking them, with the defaults that a model file keeps."""

    def build(self, plan: NetworkPlan) -> nn.Module:
        """Return a new network, whose `forward(graph)` gives one energy per atom.

        With `plan.outputs`, it gives a mapping of those and `energy`. It declares whatever else it can do by inheriting
        `Abilities`.
        """


def checked_options(schema: type[S], name: str, options: Mapping[str, Any]) -> S:
    """Return the options of the architecture `name` as a `schema`, or refuse the first that is wrong."""
    try:
        return schema(**{str(key): value for key, value in options.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        key = problem["loc"][0]
        if problem["type"] == "extra_forbidden":
            raise InputError(
                f"model.options of {name} has no {key!r:.80}. Valid: {', '.join(schema.model_fields)}."
            ) from None
        rule = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        raise InputError(f"model.options.{key} {rule}, but is {options[str(key)]!r:.200}.") from None


def check_frequencies(settings: Mapping[str, Any]) -> None:
    """Refuse the option `frequencies` if it does not fit the size of the radial basis."""
    frequencies = settings.get("frequencies")
    if frequencies is not None and len(frequencies) != settings["radial_basis"]:
        raise InputError("model.options.frequencies must have one number for each of model.radial_basis.")
