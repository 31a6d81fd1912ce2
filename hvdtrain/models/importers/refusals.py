"""Why a file is not imported. `import_model` adds the file's name."""

import reprlib
from collections.abc import Container, Mapping
from typing import Any

_HIGHEST_DEGREE = 3


class UnreadableError(Exception):
    """The file is damaged, or is no model. The message is a clause."""


class UnsupportedError(Exception):
    """The model has a feature that we cannot represent exactly."""

    def __init__(self, feature: str, cure: str = "Choose a model without that, or run this one in its own package"):
        super().__init__(f"hvdtrain has no exact equivalent of {feature}. {cure}.")


def shown(value: Any) -> str:
    """Return a value as text for a message. The text is short, however large a file makes the value."""
    short = reprlib.Repr()
    short.maxstring = 120
    short.maxother = 120
    short.maxlevel = 2
    return short.repr(value)


def require_settings(settings: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Refuse a setting that does not have its expected value. One that is left out is taken to have it."""
    for key, value in expected.items():
        if settings.get(key, value) != value:
            raise UnsupportedError(f"{key} = {shown(settings[key])}")


def require_known_settings(settings: Mapping[str, Any], known: Container[str]) -> None:
    """Refuse a setting that we do not know, since it could change the model's results."""
    unknown = [key for key in settings if key not in known]
    if unknown:
        raise UnsupportedError(f"the setting {shown(unknown[0])}")


def whole_number(name: str, value: Any, most: int, least: int = 1) -> int:
    """Return a setting as an integer, or refuse it if it is none or is out of range."""
    if not isinstance(value, int | float) or not least <= value <= most or value != int(value):
        raise UnsupportedError(f"{name} = {shown(value)} (it must be a whole number from {least} to {most})")
    return int(value)


def checked_degree(degree: Any) -> int:
    """Return a degree of the harmonics or the features, or refuse one that the kernels lack."""
    if isinstance(degree, int) and degree > _HIGHEST_DEGREE:
        raise UnsupportedError(f"l_max = {shown(degree)} (NequIP-OAM-XL has 4, and the most is {_HIGHEST_DEGREE})")
    return whole_number("l_max", degree, most=_HIGHEST_DEGREE, least=0)


def checked_version(package: str, version: str, newest: tuple[int, int]) -> tuple[int, ...]:
    """Return the first two numbers of a version, or refuse one that is later than `newest`.

    A later release may give a setting a meaning that we do not know, and would then be imported wrongly.
    """
    numbers = tuple(int(part) for part in version.split(".")[:2])
    if numbers > newest:
        known = ".".join(map(str, newest))
        raise UnsupportedError(f"the format of {package} {version:.20} (the newest that is known is {known})")
    return numbers
