"""What the words of `pair_style` and `pair_coeff` ask for, and which element each atom type is."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ase.data import atomic_masses, atomic_numbers

from hvdtrain.deploy.lammps.launch import SUPPLIED
from hvdtrain.runtime.errors import InputError

LEFT_OUT = "NULL"  # LAMMPS's word for a type that is left to another style

_SWITCHES = ("reference_energies", "trust_code")
_OPTIONS = ("head", "device", "dtype", "kernels", "charge", "spin", *_SWITCHES)
_MASS_TOLERANCE = 0.1


@dataclass(frozen=True)
class Settings:
    """The models of a pair style, and how they are run."""

    models: list[str]
    elements: list[str] | None  # of each type; None leaves that to the masses
    head: str | None = None
    device: str = "auto"
    dtype: str | None = None
    kernels: str = "auto"
    charge: float | None = None
    spin: float | None = None
    reference_energies: bool = True
    trust_code: bool = False

    @property
    def state(self) -> dict[str, float]:
        """The total charge and the spin, if they are given."""
        return {name: value for name, value in {"charge": self.charge, "spin": self.spin}.items() if value is not None}


def read_settings(style_words: Sequence[str], model_words: Sequence[str], types: int) -> Settings:
    """Return the settings of the two commands. Without words after `* *`, they are those of `hvdtrain lammps`."""
    if not model_words and SUPPLIED in os.environ:
        settings = Settings(**json.loads(os.environ[SUPPLIED]))
        if settings.elements is not None and len(settings.elements) != types:
            raise InputError(f"--elements is {' '.join(settings.elements)}. Give one for each of the {types} types.")
    else:
        settings = _models_and_elements(list(model_words), types)
    return replace(settings, **_options(style_words))


def _models_and_elements(words: list[str], types: int) -> Settings:
    models, elements = words[:-types], words[-types:]
    has_elements = all(map(_is_element, elements))
    has_more_elements = any(_is_element(word) and not Path(word).exists() for word in models)
    if not models or not has_elements or has_more_elements:
        raise InputError(
            f"pair_coeff has `{' '.join(words)}` after its stars. Give one or more models, and then an element for "
            f"each of the {types} atom types, as in `pair_coeff * * model.safetensors Si O`."
        )
    return Settings(models, elements)


def _is_element(word: str) -> bool:
    return word in atomic_numbers or word == LEFT_OUT


def _options(words: Sequence[str]) -> dict[str, Any]:
    names = words[::2]
    if len(words) % 2 or not set(names) <= set(_OPTIONS):
        raise InputError(
            f"pair_style hvdtrain has the options `{' '.join(words)}`. Each is a name and a value, and the names are "
            f"{', '.join(_OPTIONS)}. The model belongs in pair_coeff."
        )
    return {name: _value(name, word) for name, word in zip(names, words[1::2], strict=True)}


def _value(name: str, word: str) -> str | float | bool:
    if name in _SWITCHES:
        if word not in ("yes", "no"):
            raise InputError(f"{name} must be yes or no, not {word}.")
        return word == "yes"
    if name in ("charge", "spin"):
        try:
            return float(word)
        except ValueError:
            raise InputError(f"{name} must be a number, not {word}.") from None
    return word


def elements_of_types(settings: Settings, masses: Sequence[float], types: int, known: Sequence[str]) -> list[str]:
    """Return each type's element, or LEFT_OUT. `known` are those of the models, and `masses` may be empty."""
    if settings.elements is None:
        return [_by_mass(number, mass, known) for number, mass in enumerate(masses or [0.0] * types, start=1)]
    for number, element in enumerate(settings.elements, start=1):
        if element not in (*known, LEFT_OUT):
            raise InputError(f"Type {number} is {element}, but the model knows only {' '.join(known)}.")
    return settings.elements


def _by_mass(number: int, mass: float, known: Sequence[str]) -> str:
    matches = [symbol for symbol in known if abs(atomic_masses[atomic_numbers[symbol]] - mass) < _MASS_TOLERANCE]
    if len(matches) != 1:
        raise InputError(
            f"The mass of type {number}, {mass:g}, does not single out an element. Give one of the model's elements "
            f"({' '.join(known)}) for each type with --elements."
        )
    return matches[0]
