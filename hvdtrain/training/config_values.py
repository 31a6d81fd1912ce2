"""A config as a flat mapping from dotted keys to values, which is how two configs are compared."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hvdtrain.config.loading import all_keys, as_dict, is_section
from hvdtrain.config.schema import Config


def values_by_key(config: Config) -> dict[str, Any]:
    """Every value of a config."""
    return values_in(as_dict(config))


def values_in(content: Mapping[str, Any]) -> dict[str, Any]:
    """The values in the nested content of a config. That of an older release lacks the newer keys."""
    values = {}
    for path, field in all_keys():
        if is_section(field):
            continue
        with suppress(KeyError):
            value: Any = content
            for name in path:
                value = value[name]
            values[".".join(path)] = value
    return values


def is_among(key: str, keys_and_sections: Sequence[str]) -> bool:
    """Whether a list has this dotted key, or the section that it is in."""
    return key in keys_and_sections or key.partition(".")[0] in keys_and_sections
