"""NequIP (Batzner et al., Nature Communications 13, 2453, 2022)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hvdtrain.models.architecture import Architecture
from hvdtrain.models.nequip.network import NequIP
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS

if TYPE_CHECKING:
    from hvdtrain.models.recipe import Recipe

__all__ = ["NequIP", "NequIPArchitecture"]


class NequIPArchitecture(Architecture):
    shape_keys = (
        "layers",
        "l_max",
        "features",
        "radial_hidden",
        "radial_basis",
        "parity",
        "radial_knots",
        "self_connections",
    )
    embedding = "embedding"
    builds_on_meta = True

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if given:
            raise InputError("model.options must be empty for nequip, whose settings are keys of model itself.")
        return {}

    def build(self, recipe: "Recipe", blank: bool) -> NequIP:
        for name in (target.name for target in TARGETS if target.name in recipe.outputs and target.shape):
            raise InputError(f"nequip reads out scalars, and {name} is none. Set loss.{name}: 0, or use a factory.")
        extras: dict[str, Any] = {"dtype": recipe.torch_dtype, "outputs": recipe.outputs, "blank": blank}
        return NequIP(recipe.elements, recipe.cutoff, **recipe.settings | extras)
