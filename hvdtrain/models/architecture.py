"""What the trainer needs to know of a kind of network."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from pydantic import ValidationError
from torch import nn

from hvdtrain.config.schema import Section
from hvdtrain.runtime.errors import InputError

if TYPE_CHECKING:
    from hvdtrain.models.recipe import Recipe

S = TypeVar("S", bound=Section)


class Architecture(Protocol):
    """A new one inherits this, and gets a line in `recipe.ARCHITECTURES`."""

    shape_keys: tuple[str, ...] = ()
    """The keys of `model` that it follows. They join its settings, with `average_neighbours`."""
    defaults: Mapping[str, Any] = {}
    """By dotted config key, where they differ from the schema's."""
    has_heads: bool = False
    """Whether its networks follow `recipe.heads` and `graph.heads`."""
    runs_users_code: bool = False
    builds_on_meta: bool = False
    """Whether it can be built on torch's meta device, which gives its size without taking the memory."""

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """`model.options`, checked and with their defaults."""

    def build(self, recipe: "Recipe", blank: bool) -> nn.Module:
        """A network whose `forward(graph)` gives one energy per atom. With `recipe.outputs` it gives a mapping of
        those and `energy`. A `blank` one is about to be given stored weights."""


@runtime_checkable
class HasKernels(Protocol):
    """A network with a faster path than plain torch."""

    def use_kernels(self, mode: Any) -> str:
        """Follow `model.kernels` on the present device and dtype, and describe the choice."""

    @property
    def is_fused(self) -> bool:
        """If so, it does nothing on the host and ignores pairs beyond the cutoff, so CUDA graphs can replay it."""


@runtime_checkable
class HasAxes(Protocol):
    """A network that can gain elements and heads after it was saved."""

    def axes(self, kind: str) -> dict[str, int]:
        """The tensors with an entry for each of the "elements" or of the "heads", and the axis of those entries."""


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
