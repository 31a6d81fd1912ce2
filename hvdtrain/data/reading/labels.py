"""From a reader's raw frame to labels in eV and Å: keys, units, virials and validation, for all formats."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.heads import usual_spelling
from hvdtrain.data.reading.file_units import UNIT_KEYS, FileSettings, FileUnits, file_units
from hvdtrain.data.reading.findings import Finding, Kind
from hvdtrain.data.reading.frames import MAX_ATOMS, Frame, RawFrame, split_numbers
from hvdtrain.geometry.neighbours import cell_volume
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import STRESS, TARGETS, Target, with_prefixes

CONVENTIONAL_KEYS = {target.name: target.keys for target in TARGETS} | {
    "virial": with_prefixes("virial", "virials"),
    "weight": ("weight", "config_weight"),
}
_PER_ATOM = {target.name for target in TARGETS if target.per_atom}
_OTHER_KEYS: dict[str, tuple[str, ...]] = {
    f"{target.name}_weight": (f"config_{target.name}_weight",) for target in TARGETS
} | {
    "config_type": ("config_type",),
    "head": ("head",),
    "virial_weight": ("config_virials_weight",),
}
# A model that sees only the atoms cannot tell frames apart that differ in these.
ELECTRONIC_STATE = {
    "total charge": ("charge", "total_charge", "tot_charge", "net_charge"),
    "spin": ("spin", "total_spin", "multiplicity", "spin_multiplicity"),
}
_OTHER_KEYS |= ELECTRONIC_STATE | {f"{quantity}_unit": keys for quantity, keys in UNIT_KEYS.items()}
_MOST_STATES = 20
_VOIGT, _VOIGT_TRANSPOSED = [0, 4, 8, 5, 2, 1], [0, 4, 8, 7, 6, 3]
_GPUMD_MISSING_VIRIAL = -1e6
_LARGEST_COORDINATE = 1e8
_ATOMIC_NUMBERS = frozenset(range(1, 119))
_PLAIN_DECIMAL = re.compile(r"-?[0-9]{1,20}\.[0-9]*")
PREDICTION_MARK = "predicted_for"  # the key by which hvdtrain knows its own predictions
_LEAVING_OUT = (Kind.UNUSABLE_LABEL, Kind.OTHER_SURFACE)
_TARGET_NAMES = tuple(target.name for target in TARGETS)
_NO_VIRIAL = Finding(
    Kind.UNUSABLE_LABEL, "have a virial of -1e6, GPUMD's mark for none, so it is left out", (STRESS.name,)
)
ZERO_STRESS = Finding(
    Kind.UNUSABLE_LABEL, "have a stress of exactly zero, which stands for none, so it is left out", (STRESS.name,)
)
_NO_CELL = Finding(
    Kind.UNUSABLE_LABEL, "have a stress or virial but no periodic cell, so it is left out", (STRESS.name,)
)


class Labeller:
    """Interprets the frames of one file, and counts in `notes` what it found and took."""

    def __init__(self, settings: ReadingConfig, keep_unconverged: bool = False) -> None:
        self._settings, self._keep_unconverged = settings, keep_unconverged
        # Frames mostly repeat one set of keys, so matching is done once per set.
        self._matches: dict[tuple, dict[str, list[str]]] = {}
        self._uses: Counter[tuple] = Counter()
        self._units: dict[tuple, FileUnits] = {}
        self._counts: dict[str, Counter[str]] = {name: Counter() for name in ("units", "named", *ELECTRONIC_STATE)}
        self._findings: Counter[Finding] = Counter()

    def notes(self) -> dict[str, Counter[str]]:
        """Frame counts: of the keys `present`, of those taken for each label, of `findings`, of the `units` that the
        file states, of the quantities whose unit is `named` by anyone, and of each charge and spin."""
        notes: dict[str, Counter[str]] = {name: Counter() for name in ("present", *CONVENTIONAL_KEYS)}
        for signature, count in self._uses.items():
            notes["present"].update(dict.fromkeys((*signature[0], *signature[1]), count))
            for label in CONVENTIONAL_KEYS.keys() & self._matches[signature]:
                notes[label][self._matches[signature][label][0]] += count
        notes["findings"] = Counter({finding.as_key(): count for finding, count in self._findings.items()})
        return notes | self._counts

    def interpret(self, raw: RawFrame) -> Frame:
        if left_out := raw.unconverged and not self._keep_unconverged:  # its labels may well be NaN
            raw.values, raw.arrays = {}, {}
        signature = (tuple(raw.values), tuple(raw.arrays), raw.standard)
        if (keys := self._matches.get(signature)) is None:
            keys = self._matches[signature] = self._match(raw)
        self._uses[signature] += 1
        units = self._file_units(raw, keys)
        factors = units.factors
        findings = [*raw.findings, *units.findings]
        if PREDICTION_MARK in raw.values:
            findings += self._about_predictions(keys)
        findings = self._in_force(findings, keys)
        self._findings.update(findings)
        unwanted = _labels_left_out(findings)
        if unwanted:
            keys = {label: found for label, found in keys.items() if label not in unwanted}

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
        config_type, head = (str(raw.values[keys[key][0]]) if key in keys else "" for key in ("config_type", "head"))
        head = head.strip() if self._settings.old_rules else usual_spelling(head.strip())
        frame = Frame(
            raw.numbers, positions, cell, raw.pbc, volume, labels, weights, config_type, raw.unconverged, head
        )
        if unwanted and not (labels or left_out or self._settings.old_rules):
            frame.lost_labels = left_out = True
        if not (left_out or frame.is_isolated_atom):
            self._note_electronic_state(raw, keys)
        return frame

    def _in_force(self, findings: list[Finding], keys: dict[str, list[str]]) -> list[Finding]:
        """Those of a frame's findings that bear on it, each once, with the kind that it has in this run."""
        result = []
        for finding in dict.fromkeys(findings):
            refuses_labels = finding.kind is Kind.PREDICTED or (finding.kind is Kind.UNKNOWN_UNIT and finding.labels)
            if refuses_labels and keys.keys().isdisjoint(_with_virial(finding.labels or _TARGET_NAMES)):
                continue
            if self._settings.old_rules and finding.kind not in (Kind.NOTE, Kind.UNUSABLE_LABEL):
                text = f"{finding.text}. This run began before that was checked, so it reads them as it did then"
                finding = replace(finding, kind=Kind.NOTE, text=text)
            result.append(finding)
        return result

    def _about_predictions(self, keys: dict[str, list[str]]) -> list[Finding]:
        """In a file of predictions, the model's values are those under the targets' own names."""
        predicted = tuple(name for name in _TARGET_NAMES if name in keys.get(name, ()))
        if not predicted:
            return []
        named = [getattr(self._settings.keys, name) or "" for name in _TARGET_NAMES]
        if any(key.startswith("label_") for key in named) and not self._settings.old_rules:
            text = f"have only a model's prediction for their {' and '.join(predicted)}, so that is left out"
            return [Finding(Kind.UNUSABLE_LABEL, text, predicted)]
        text = (
            f"hold a model's predictions, as their key {PREDICTION_MARK} shows. The labels that it was compared with, "
            "if any, are read with 'data.keys={energy: label_energy, forces: label_forces}', to which "
            "`stress: label_stress` adds their stress"
        )
        return [Finding(Kind.PREDICTED, text, predicted)]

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

    def _file_units(self, raw: RawFrame, keys: dict[str, list[str]]) -> FileUnits:
        stated = {name: str(raw.values[keys[f"{name}_unit"][0]]) for name in UNIT_KEYS if f"{name}_unit" in keys}
        case = (raw.standard, *stated.items())
        if case not in self._units:
            is_overruled = raw.unconverted and isinstance(self._settings, FileSettings) and not self._settings.old_rules
            settings = self._settings if is_overruled or not raw.standard else ReadingConfig()
            self._units[case] = file_units(settings, stated)
        units = self._units[case]
        if units.taken:
            self._counts["units"].update(units.taken)
        if raw.standard or units.known:
            self._counts["named"].update(UNIT_KEYS.keys() if raw.standard else sorted(units.known))
        return units

    def _note_electronic_state(self, raw: RawFrame, keys: dict[str, list[str]]) -> None:
        for name in ELECTRONIC_STATE.keys() & keys.keys():
            with suppress(FrameError):  # such a key may hold anything
                value = f"{round(_numbers(name, raw.values[keys[name][0]], (1,)).item(), 2) + 0:g}"
                if value in self._counts[name] or len(self._counts[name]) < _MOST_STATES:
                    self._counts[name][value] += 1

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
            self._findings[_NO_VIRIAL] += 1
            virial = None
        if stress is None and virial is None:
            return None, "stress"
        if volume < 1e-9:
            self._findings[_NO_CELL] += 1
            return None, "stress"
        only_zeros = not any(tensor.any() for tensor in (stress, virial) if tensor is not None)
        if only_zeros and not self._settings.old_rules:
            self._findings[ZERO_STRESS] += 1
            return None, "stress"
        if virial is not None:
            virial = _voigt(virial) * (-factors["virial"] / volume)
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


def _labels_left_out(findings: list[Finding]) -> set[str]:
    labels = set()
    for finding in findings:
        if finding.kind in _LEAVING_OUT:
            labels |= _with_virial(finding.labels or _TARGET_NAMES)
    return labels


def _with_virial(targets: tuple[str, ...]) -> set[str]:
    """The labels of a file from which these targets can come."""
    return {*targets, "virial"} if STRESS.name in targets else set(targets)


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
