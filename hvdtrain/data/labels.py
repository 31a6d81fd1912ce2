"""From a reader's raw frame to labels in eV and Å: keys, units, virials and validation, for all formats."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.config.values import unit_factor
from hvdtrain.data.frames import MAX_ATOMS, Frame, FrameError, RawFrame, split_numbers
from hvdtrain.data.neighbours import cell_volume
from hvdtrain.targets import STRESS, TARGETS, Target, with_prefixes

CONVENTIONAL_KEYS = {target.name: target.keys for target in TARGETS} | {
    "virial": with_prefixes("virial", "virials"),
    "weight": ("weight", "config_weight"),
}
_PER_ATOM = {target.name for target in TARGETS if target.per_atom}
_OTHER_KEYS = {f"{target.name}_weight": (f"config_{target.name}_weight",) for target in TARGETS} | {
    "config_type": ("config_type",),
    "virial_weight": ("config_virials_weight",),
    "energy_unit": ("energy_unit",),
    "length_unit": ("length_unit",),
    "stress_unit": ("stress_unit",),
}
_VOIGT, _VOIGT_TRANSPOSED = [0, 4, 8, 5, 2, 1], [0, 4, 8, 7, 6, 3]
_GPUMD_MISSING_VIRIAL = -1e6
_LARGEST_COORDINATE = 1e8
_ATOMIC_NUMBERS = frozenset(range(1, 119))
_PLAIN_DECIMAL = re.compile(r"-?[0-9]{1,20}\.[0-9]*")
_UNKNOWN_UNITS = (
    "state no unit and are read as eV, but MD17 and rMD17 are in kcal/mol; set data.units.energy to the right one"
)


class Labeller:
    """Interprets the frames of one file, and counts in `notes` what it found and took."""

    def __init__(self, settings: ReadingConfig) -> None:
        self._settings = settings
        units = settings.units
        energy, length = unit_factor("energy", units.energy or "eV"), unit_factor("length", units.length or "A")
        self._factors = {t.name: energy**t.energy_power / length**-t.length_power for t in TARGETS} | {"length": length}
        if units.stress:
            self._factors["stress"] = unit_factor("stress", units.stress)
        # Frames mostly repeat one set of keys, so matching is done once per set.
        self._matches: dict[tuple, dict[str, list[str]]] = {}
        self._uses: Counter[tuple] = Counter()
        self._remarks: Counter[str] = Counter()

    def notes(self) -> dict[str, Counter[str]]:
        """Frame counts: of the keys `present`, of those taken for each label, and of `remarks`."""
        notes: dict[str, Counter[str]] = {name: Counter() for name in ("present", *CONVENTIONAL_KEYS)}
        for signature, count in self._uses.items():
            notes["present"].update(dict.fromkeys((*signature[0], *signature[1]), count))
            for label in CONVENTIONAL_KEYS.keys() & self._matches[signature]:
                notes[label][self._matches[signature][label][0]] += count
        return notes | {"remarks": self._remarks}

    def interpret(self, raw: RawFrame) -> Frame:
        signature = (tuple(raw.values), tuple(raw.arrays), raw.standard)
        if (keys := self._matches.get(signature)) is None:
            keys = self._matches[signature] = self._match(raw)
        self._uses[signature] += 1
        factors = dict.fromkeys(self._factors, 1.0) if raw.standard else self._factors
        self._check_declared_units(raw, keys, factors)
        if raw.remark:
            self._remarks[raw.remark] += 1
        if raw.units_unknown and not self._settings.units.energy:
            self._remarks[_UNKNOWN_UNITS] += 1

        positions, cell = _geometry(raw, factors["length"])
        volume = cell_volume(cell) if any(raw.pbc.tolist()) else 0.0
        frame_weight = _weight("weight", raw, keys)
        labels, weights = {}, []
        for target in TARGETS:
            if target is STRESS:
                value, source = self._stress(raw, keys, factors, volume)
            else:
                value, source = _plain_label(target, raw, keys, factors[target.name]), target.name
            weight = _weight(f"{source}_weight", raw, keys)
            weights.append(frame_weight * weight)
            # MACE writes zeros for a missing label and gives that label a weight of zero.
            if value is not None and weight and (volume or not target.needs_cell):
                labels[target.name] = value
        config_type = str(raw.values[keys["config_type"][0]]) if "config_type" in keys else ""
        return Frame(raw.numbers, positions, cell, raw.pbc, volume, labels, weights, config_type)

    def _match(self, raw: RawFrame) -> dict[str, list[str]]:
        matches = {}
        for label, names in (CONVENTIONAL_KEYS | _OTHER_KEYS).items():
            present = raw.arrays if label in _PER_ATOM else raw.values
            names += (raw.conventions or {}).get(label, ())
            chosen = getattr(self._settings.keys, label, None)
            if chosen in present:  # an exact name also settles between two that differ only in case
                names, present = (chosen.lower(),), {chosen: None}
            elif chosen and not raw.standard:
                names = (chosen.lower(),)
            if found := [key for key in present if key.lower() in names]:
                matches[label] = found
        # Naming only one of stress and virial settles which of the two is meant.
        keys = self._settings.keys
        if not raw.standard and bool(keys.stress) != bool(keys.virial):
            named, other = ("stress", "virial") if keys.stress else ("virial", "stress")
            if named in matches:
                matches.pop(other, None)
        return matches

    def _check_declared_units(self, raw: RawFrame, keys: dict[str, list[str]], factors: dict) -> None:
        for quantity in ("energy", "length", "stress"):
            if f"{quantity}_unit" not in keys or getattr(self._settings.units, quantity):
                continue
            declared = str(raw.values[keys[f"{quantity}_unit"][0]])
            try:
                agrees = math.isclose(unit_factor(quantity, declared), factors[quantity], rel_tol=1e-6)
            except ValueError:
                agrees = False
            if not agrees:
                raise FrameError(
                    f"it declares its {quantity} unit as {declared!r}, which is not what is being assumed. "
                    f"Set data.units.{quantity} to the file's unit."
                )

    def _stress(
        self, raw: RawFrame, keys: dict[str, list[str]], factors: dict[str, float], volume: float
    ) -> tuple[np.ndarray | None, str]:
        if "stress" not in keys and "virial" not in keys:
            return None, "stress"
        stress, virial = (
            _label(name, raw.values, keys, (6, 9)) if _weight(f"{name}_weight", raw, keys) else None
            for name in ("stress", "virial")
        )
        if virial is not None and (virial == _GPUMD_MISSING_VIRIAL).all():
            self._remarks["have a virial of -1e6, GPUMD's mark for none, so it is left out"] += 1
            virial = None
        if stress is None and virial is None:
            return None, "stress"
        if volume < 1e-9:
            self._remarks["have a stress or virial but no periodic cell, so it is left out"] += 1
            return None, "stress"
        if virial is not None:
            virial = _voigt(virial) * (-factors["energy"] / volume)
        if stress is None:
            return virial, "virial"
        stress = _voigt(stress) * factors["stress"]
        if virial is not None and np.abs(stress - virial).max() > 1e-5 + 1e-3 * np.abs(stress).max():
            names = keys["stress"][0], keys["virial"][0]
            raise FrameError(
                f"{names[0]} and {names[1]} disagree: they give a stress of {_brief(stress)} and "
                f"{_brief(virial)} eV/Å³. Check data.units.stress, or choose one with "
                f"`data.keys: {{stress: {names[0]}}}` or `data.keys: {{virial: {names[1]}}}`."
            )
        return stress, "stress"


def _geometry(raw: RawFrame, length: float) -> tuple[np.ndarray, np.ndarray]:
    atoms = len(raw.numbers)
    if not 0 < atoms <= MAX_ATOMS:
        raise FrameError(f"it has {atoms:,} atoms, and a frame may have from 1 to {MAX_ATOMS:,}. Remove it.")
    if not _ATOMIC_NUMBERS.issuperset(raw.numbers.tolist()):
        raise FrameError(f"an atom is no chemical element: {_brief(np.unique(raw.numbers))}. Correct it.")
    if raw.positions.shape != (atoms, 3) or raw.cell.shape != (3, 3):
        raise FrameError(f"its positions have shape {raw.positions.shape} for {atoms} atoms. Write it again.")
    both = np.multiply(np.concatenate([raw.positions, raw.cell]), length, dtype=float, order="C")
    if not np.abs(both).max() < _LARGEST_COORDINATE:
        raise FrameError("a position or cell vector is NaN, infinite or beyond 1e8 Å. Remove the frame.")
    return both[:-3], both[-3:]


def _plain_label(target: Target, raw: RawFrame, keys: dict[str, list[str]], factor: float) -> Any:
    if target.per_atom:
        value = _label(target.name, raw.arrays, keys, (len(raw.numbers) * target.components,))
        return None if value is None else value.reshape(-1, *target.shape) * factor
    if target.shape:
        value = _label(target.name, raw.values, keys, target.shape)
    else:
        value = _scalar(target.name, raw, keys, None)
    return None if value is None else value * factor


def _scalar(label: str, raw: RawFrame, keys: dict[str, list[str]], default: Any) -> Any:
    if label not in keys:
        return default
    first, *others = keys[label]
    if not others and isinstance(text := raw.values[first], str) and _PLAIN_DECIMAL.fullmatch(text):
        return float(text)  # nearly every energy is, and NumPy would take ten times as long
    value = _label(label, raw.values, keys, (1,))
    return default if value is None else value.item()


def _weight(label: str, raw: RawFrame, keys: dict[str, list[str]]) -> float:
    weight = _scalar(label, raw, keys, 1.0)
    if weight < 0:
        raise FrameError(f"{keys[label][0]} is {weight}. A weight must not be negative.")
    return weight


def _label(label: str, source: dict[str, Any], keys: dict[str, list[str]], sizes: tuple[int, ...]) -> np.ndarray | None:
    if label not in keys:
        return None
    first, *others = keys[label]
    value = _numbers(first, source[first], sizes)
    for other in others:
        rival = _numbers(other, source[other], sizes)
        pair = (_voigt(value), _voigt(rival)) if value.size != rival.size else (value, rival)
        if not np.allclose(*pair, rtol=1e-12, atol=1e-6):
            cure = f"Choose one with `data.keys: {{{label}: {other}}}` or `data.keys: {{{label}: {first}}}`."
            raise FrameError(
                f"both {first} ({_brief(value)}) and {other} ({_brief(rival)}) could be the {label}. "
                + (cure if label in CONVENTIONAL_KEYS else "Remove one of them.")
            )
    return value


def _numbers(key: str, value: Any, sizes: tuple[int, ...]) -> np.ndarray:
    try:
        numbers = np.array(split_numbers(value) if isinstance(value, str) else value, dtype=float).ravel()
    except (TypeError, ValueError):
        raise FrameError(f"{key} is not numeric: {_first_misfit(value)!r:.80}. Correct it.") from None
    if numbers.size not in sizes:
        expected = " or ".join(map(str, sizes))
        raise FrameError(f"{key} has {numbers.size} numbers ({_brief(numbers)}), not {expected}. Correct it.")
    if not np.isfinite(numbers).all():
        raise FrameError(f"{key} holds NaN or infinity. Remove the frame, or leave that label out of it.")
    return numbers


def _first_misfit(value: Any) -> Any:
    """Of a table that cannot be read as numbers, the row to blame."""
    for row in value if isinstance(value, list | tuple) else ():
        try:
            np.array(row, dtype=float)
        except (TypeError, ValueError):
            return row
    return value


def _voigt(tensor: np.ndarray) -> np.ndarray:
    return tensor if tensor.size == 6 else (tensor[_VOIGT] + tensor[_VOIGT_TRANSPOSED]) / 2


def _brief(numbers: np.ndarray) -> str:
    return " ".join(f"{number:.10g}" for number in numbers[:3]) + (" ..." if len(numbers) > 3 else "")
