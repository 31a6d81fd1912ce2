"""What the trainer needs to know of a kind of network."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from torch import nn

if TYPE_CHECKING:
    from hvdtrain.models.recipe import Recipe


class Architecture(Protocol):
    """A new one inherits this, and gets a line in `recipe.ARCHITECTURES`."""

    shape_keys: tuple[str, ...] = ()
    """The keys of `model` that it follows. They join its settings, with `average_neighbours`."""
    defaults: Mapping[str, Any] = {}
    """By dotted config key, where they differ from the schema's."""
    embedding: str | None = None
    """The tensor with a row for each element, if no other depends on them. A saved model can then gain elements."""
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
