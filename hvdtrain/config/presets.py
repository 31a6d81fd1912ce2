"""The networks that `model.preset` names. Neither the data nor the budget has a say in them."""

from typing import Any

from hvdtrain.config.schema import ModelConfig

_ADDITIONS = {"products": 2, "radial_decay": True}  # to NequIP as it was published

# By architecture and preset, the keys of `model` that differ from the architecture's defaults.
_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "nequip": {
        "fast": _ADDITIONS | {"layers": 2, "features": 8, "l_max": 1, "first_l_max": 3, "products": 3, "cutoff": 4.2},
        "balanced": _ADDITIONS | {"layers": 3},
        "accurate": _ADDITIONS | {"layers": 3, "l_max": 3},
    },
    "mace": {
        "fast": {"l_max": 0},
        "balanced": {},
        "accurate": {"l_max": 2, "features": 64},
    },
}


def has_presets(model: ModelConfig) -> bool:
    """Whether a preset shapes this network. A user's own architecture and a fine-tuned model have none."""
    return model.name in _PRESETS and not model.init_from and not _asks_for_another_form(model)


def _asks_for_another_form(model: ModelConfig) -> bool:
    """Whether the config leaves out the preset, and has a key that only the forms of other packages' NequIP need."""
    if model.name != "nequip" or "preset" in model.model_fields_set:
        return False
    has_options = bool(model.options.keys() - {"envelope_order"})
    return has_options or model.parity or model.radial_knots is None or model.self_connections is None


def preset_defaults(architecture: str, preset: str | None) -> dict[str, Any]:
    """The defaults that a preset gives, by dotted key. A user's own architecture has no presets."""
    if architecture not in _PRESETS or preset is None:
        return {"model.preset": None}
    return {f"model.{key}": value for key, value in _PRESETS[architecture][preset].items()}
