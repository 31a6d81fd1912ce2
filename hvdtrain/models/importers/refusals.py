"""Why a file is not imported. `import_model` adds the file's name and the cure."""

import reprlib
from collections.abc import Mapping
from typing import Any


class UnreadableError(Exception):
    """The file is damaged, or is no model. The message is a clause."""


class UnsupportedError(Exception):
    """The model has a feature that we cannot represent exactly. The message names the feature."""


def shown(value: Any) -> str:
    """Short, however large a file makes the value."""
    short = reprlib.Repr()
    short.maxstring, short.maxother, short.maxlevel = 120, 120, 2
    return short.repr(value)


def require_settings(settings: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """A setting that is left out has the expected value."""
    for key, value in expected.items():
        if settings.get(key, value) != value:
            raise UnsupportedError(f"{key} = {shown(settings[key])}")


def whole_number(name: str, value: Any, most: int, least: int = 1) -> int:
    if not isinstance(value, int | float) or not least <= value <= most or value != int(value):
        raise UnsupportedError(f"{name} = {shown(value)} (it must be a whole number from {least} to {most})")
    return int(value)


def checked_version(package: str, version: str, newest: tuple[int, int]) -> tuple[int, ...]:
    """A later release may give a setting a meaning that we do not know, and would then be imported wrongly."""
    numbers = tuple(int(part) for part in version.split(".")[:2])
    if numbers > newest:
        known = ".".join(map(str, newest))
        raise UnsupportedError(f"the format of {package} {version:.20} (the newest that is known is {known})")
    return numbers
