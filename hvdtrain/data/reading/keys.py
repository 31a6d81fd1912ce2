"""Which of a frame's keys hold its labels, their weights and their units."""

from collections.abc import Collection

from hvdtrain.config.schema import KeysConfig
from hvdtrain.data.reading.file_units import UNIT_KEYS
from hvdtrain.data.reading.frames import RawFrame
from hvdtrain.targets import TARGETS, with_prefixes

MatchedKeys = dict[str, list[str]]
"""For each quantity that a frame has, the keys that hold it, spelt as in the file."""

PREDICTION_MARK = "predicted_for"  # the key by which hvdtrain knows its own predictions

# Each table gives the lower-case keys of a quantity. `data.keys` can name another key for those of the first two.
CONVENTIONAL_KEYS = {
    **{target.name: target.keys for target in TARGETS},
    "virial": with_prefixes("virial", "virials"),
    "weight": ("weight", "config_weight"),
}
# Of several keys in one frame the first counts, since the last ones can also mean other things.
STATE_KEYS = {
    "charge": ("total_charge", "tot_charge", "net_charge", "charge"),
    "spin": ("multiplicity", "spin_multiplicity", "total_spin", "spin"),
}
_ALL_KEYS: dict[str, tuple[str, ...]] = {
    **CONVENTIONAL_KEYS,
    **{f"{target.name}_weight": (f"config_{target.name}_weight",) for target in TARGETS},
    "config_type": ("config_type",),
    "head": ("head",),
    "virial_weight": ("config_virials_weight",),
    **STATE_KEYS,
    **{f"{quantity}_unit": keys for quantity, keys in UNIT_KEYS.items()},
}
_PER_ATOM = {target.name for target in TARGETS if target.per_atom}


def match_keys(raw: RawFrame, config: KeysConfig) -> MatchedKeys:
    """Return the keys of each quantity that the frame has."""
    matched = {}
    for quantity in _ALL_KEYS:
        keys = _keys_of(quantity, raw, getattr(config, quantity, None))
        if keys:
            matched[quantity] = keys
    for quantity in STATE_KEYS.keys() & matched.keys():
        if not getattr(config, quantity):
            matched[quantity].sort(key=lambda key: STATE_KEYS[quantity].index(key.lower()))
    if raw.standard:
        return matched
    # Naming only one of stress and virial settles which of the two is meant.
    if config.stress and not config.virial and "stress" in matched:
        matched.pop("virial", None)
    if config.virial and not config.stress and "virial" in matched:
        matched.pop("stress", None)
    return matched


def _keys_of(quantity: str, raw: RawFrame, configured_key: str | None) -> list[str]:
    present: Collection[str] = raw.arrays if quantity in _PER_ATOM else raw.values
    if configured_key is not None and configured_key in present:
        return [configured_key]  # an exact name also settles between two that differ only in case
    if configured_key and not raw.standard:
        accepted: tuple[str, ...] = (configured_key.lower(),)
    else:
        conventions = raw.conventions or {}
        accepted = _ALL_KEYS[quantity] + conventions.get(quantity, ())
    return [key for key in present if key.lower() in accepted]
