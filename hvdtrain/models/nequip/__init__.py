"""NequIP (Batzner et al., Nature Communications 13, 2453, 2022)."""

from collections.abc import Mapping
from typing import Any

from hvdtrain.models.architecture import Architecture, NetworkPlan, check_frequencies, checked_options
from hvdtrain.models.nequip.network import NequIP
from hvdtrain.models.nequip.options import Options
from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import TARGETS

__all__ = ["NequIP", "NequIPArchitecture"]


class NequIPArchitecture(Architecture):
    """The architecture that `model.name: nequip` selects."""

    shape_keys = (
        "layers",
        "l_max",
        "features",
        "radial_hidden",
        "radial_basis",
        "parity",
        "radial_knots",
        "self_connections",
        "products",
        "first_l_max",
        "radial_decay",
    )
    builds_on_meta = True
    has_heads = True

    def options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return checked_options(Options, "nequip", options).model_dump(exclude_unset=True)

    def build(self, plan: NetworkPlan) -> NequIP:
        _check(plan)
        return NequIP(
            plan.elements,
            plan.cutoff,
            dtype=plan.dtype,
            outputs=plan.outputs,
            heads=plan.heads,
            for_loading=plan.for_loading,
            **plan.settings,
        )


def _check(plan: NetworkPlan) -> None:
    """Refuse outputs that the network cannot give, and settings that contradict each other."""
    for target in TARGETS:
        name = target.name
        if name in plan.outputs and target.shape:
            raise InputError(f"nequip reads out scalars, and {name} is none. Set loss.{name}: 0, or use a factory.")
    settings = plan.settings
    if any(max(path) > settings["l_max"] for path in settings.get("paths") or ()):
        raise InputError(f"model.options.paths has a degree above model.l_max, which is {settings['l_max']}.")
    check_frequencies(settings)
    _check_additions(settings)
    if (settings.get("xplor_start") or 0) >= plan.cutoff:
        raise InputError(f"model.options.xplor_start must be below model.cutoff, which is {plan.cutoff}.")
    if settings.get("solid_harmonics") and settings["radial_knots"]:
        raise InputError("model.options.solid_harmonics does not work with a spline. Set model.radial_knots: null.")


def _check_additions(settings: Mapping[str, Any]) -> None:
    """Refuse what does not work together with the products or the radial decay, which other packages do not have."""
    others = [f"model.options.{key}" for key in Options.model_fields if key in settings and key != "envelope_order"]
    cure = "Remove it, or set model.preset: null for NequIP in its original form."
    if settings["products"] > 1 and (others or settings["parity"]):
        raise InputError(f"{(*others, 'model.parity')[0]} does not work with model.products above 1. {cure}")
    if settings["radial_decay"] and (others or not settings["radial_knots"]):
        raise InputError(f"{(*others, 'model.radial_knots: null')[0]} does not work with model.radial_decay. {cure}")
    first_l_max = settings["first_l_max"]
    if first_l_max is not None and (settings["products"] == 1 or first_l_max < settings["l_max"]):
        raise InputError("model.first_l_max needs model.products above 1, and must be at least model.l_max.")
