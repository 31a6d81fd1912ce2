"""What a network can do beyond giving one energy for each atom."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from hvdtrain.data.states import State
from hvdtrain.geometry.graph import Graph
from hvdtrain.kernels.choosing import Mode
from hvdtrain.runtime.errors import InputError

Axis = Literal["elements", "heads"]


class Abilities:
    """The one way in which a network declares its abilities: it inherits this class and overrides what it can do.

    The defaults describe a plain torch module, such as the network of a user's factory.
    """

    can_split = False
    """Whether it exchanges the features of a graph's ghosts between its layers, so that ranks can share a structure."""

    @property
    def is_fused(self) -> bool:
        """Whether it runs on fused kernels. It then does nothing on the host and ignores pairs beyond the cutoff, so
        CUDA graphs can record it."""
        return False

    def use_kernels(self, mode: Mode) -> str:
        """Follow `model.kernels` on the present device and dtype, and describe the choice for the log."""
        if mode == "fused":
            raise InputError(
                f"`kernels: fused` is set, but the model ({self._name()}) has no fused kernels. Set it to auto."
            )
        return "the model's own"

    def with_pair_gradients(self, graph: Graph, shares: Tensor | None) -> tuple[dict[str, Tensor], Tensor] | None:
        """Return its outputs and its energy's gradient with respect to the pair vectors, or None to use autograd.

        In the gradient, each atom's energy is multiplied by its entry of `shares`.
        """
        return None

    def freeze(self) -> None:
        """Take it that its weights will not change again, so that what depends on them alone can be kept."""

    def embed_states(self, states: Sequence[State]) -> None:
        """Add what it needs to tell these charges and spins apart. Without that, it can still read `graph.inputs`."""

    def axes(self, axis: Axis) -> dict[str, int]:
        """Return the names of the tensors that have an entry for each element or head, with that dimension.

        A network that names them can gain elements or heads after it was saved.
        """
        return {}

    def _name(self) -> str:
        return type(self).__name__


class _OfPlainModule(Abilities):
    """The default abilities, for a network that does not inherit `Abilities`."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network

    def _name(self) -> str:
        return type(self._network).__name__


def abilities_of(network: nn.Module) -> Abilities:
    return network if isinstance(network, Abilities) else _OfPlainModule(network)
