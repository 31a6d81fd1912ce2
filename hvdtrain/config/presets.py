"""The networks that `model.preset` names. Neither the data nor the budget has a say in them."""

from typing import Any

# By architecture and preset, the keys of `model` that differ from the architecture's defaults.
_PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "nequip": {
        "fast": {"layers": 2},
        "balanced": {},
        "accurate": {"l_max": 3},
    },
    "mace": {
        "fast": {"l_max": 0},
        "balanced": {},
        "accurate": {"l_max": 2, "features": 64},
    },
}


def preset_defaults(architecture: str, preset: str | None) -> dict[str, Any]:
    """The defaults that a preset gives, by dotted key. A user's own architecture has no presets."""
    if architecture not in _PRESETS or preset is None:
        return {"model.preset": None}
    return {f"model.{key}": value for key, value in _PRESETS[architecture][preset].items()}
