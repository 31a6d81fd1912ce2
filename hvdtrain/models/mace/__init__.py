"""MACE (Batatia et al., NeurIPS 2022) on our kernels."""

from collections.abc import Mapping
from typing import Any

from hvdtrain.models.architecture import Architecture, NetworkPlan, checked_options
from hvdtrain.models.mace.network import Mace
from hvdtrain.models.mace.options import Options
from hvdtrain.models.mace.stored import StoredMace
from hvdtrain.runtime.errors import InputError

__all__ = ["Mace", "MaceArchitecture"]


class MaceArchitecture(Architecture):
    shape_keys = ("layers", "l_max", "features", "radial_hidden", "radial_basis", "radial_knots")
    defaults: Mapping[str, Any] = {"model.layers": 2, "model.l_max": 1, "model.radial_hidden": [64, 64, 64]}
    has_heads = True

    def options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        chosen = checked_options(Options, "mace", given)
        return chosen.model_dump(include={"correlation", "max_ell"} | chosen.model_fields_set)

    def build(self, plan: NetworkPlan) -> Mace:
        settings = dict(plan.settings)
        if isinstance(settings["features"], list):
            raise InputError("model.features must be one number for mace, whose rotation orders share their channels.")
        if settings.get("agnesi") and settings["radial_knots"]:
            raise InputError(
                "With model.options.agnesi, each pair of elements has its own radial weights, which one spline cannot "
                "hold. Set model.radial_knots: null."
            )
        if (frequencies := settings.get("frequencies")) is not None and len(frequencies) != settings["radial_basis"]:
            raise InputError("model.options.frequencies must have one number for each of model.radial_basis.")
        settings |= {"dtype": plan.dtype, "heads": plan.heads, "for_loading": plan.for_loading}
        if plan.stored_shapes:
            return StoredMace(plan.elements, plan.cutoff, stored_shapes=plan.stored_shapes, **settings)
        return Mace(plan.elements, plan.cutoff, **settings)
