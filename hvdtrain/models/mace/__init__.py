"""MACE (Batatia et al., NeurIPS 2022) on our kernels."""

from collections.abc import Mapping
from typing import Any

from hvdtrain.models.architecture import Architecture, NetworkPlan, check_frequencies, checked_options
from hvdtrain.models.mace.network import Mace
from hvdtrain.models.mace.options import Options
from hvdtrain.models.mace.stored import StoredMace
from hvdtrain.runtime.errors import InputError

__all__ = ["Mace", "MaceArchitecture"]


class MaceArchitecture(Architecture):
    """The architecture that `model.name: mace` selects."""

    shape_keys = ("layers", "l_max", "features", "radial_hidden", "radial_basis", "radial_knots")
    defaults: Mapping[str, Any] = {"model.layers": 2, "model.l_max": 1, "model.radial_hidden": [64, 64, 64]}
    has_heads = True

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        checked = checked_options(Options, "mace", options)
        return checked.model_dump(include={"correlation", "max_ell"} | checked.model_fields_set)

    def build(self, plan: NetworkPlan) -> Mace:
        settings = dict(plan.settings)
        if isinstance(settings["features"], list):
            raise InputError("model.features must be one number for mace, whose rotation orders share their channels.")
        if settings.get("agnesi") and settings["radial_knots"]:
            raise InputError(
                "With model.options.agnesi, each pair of elements has its own radial weights, which one spline cannot "
                "hold. Set model.radial_knots: null."
            )
        check_frequencies(settings)
        settings |= {"dtype": plan.dtype, "heads": plan.heads, "for_loading": plan.for_loading}
        if plan.stored_shapes:
            return StoredMace(plan.elements, plan.cutoff, stored_shapes=plan.stored_shapes, **settings)
        return Mace(plan.elements, plan.cutoff, **settings)
