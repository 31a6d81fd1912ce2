"""From a reader's raw frame to a checked frame in eV and Å, in the same way for all formats."""

from collections import Counter
from typing import Any

import numpy as np

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.heads import usual_spelling
from hvdtrain.data.reading import label_findings, values
from hvdtrain.data.reading.electronic_state import read_state, unread_states
from hvdtrain.data.reading.file_units import UNIT_KEYS, FileSettings, FileUnits, file_units
from hvdtrain.data.reading.findings import Finding
from hvdtrain.data.reading.frames import MAX_ATOMS, Frame, RawFrame
from hvdtrain.data.reading.keys import CONVENTIONAL_KEYS, PREDICTION_MARK, STATE_KEYS, MatchedKeys, match_keys
from hvdtrain.data.reading.stress import read_stress
from hvdtrain.geometry.neighbours import cell_volume
from hvdtrain.runtime.errors import FrameError
from hvdtrain.targets import STRESS, TARGETS

_LARGEST_COORDINATE = 1e8
_ATOMIC_NUMBERS = frozenset(range(1, 119))

_KeySet = tuple[tuple[str, ...], tuple[str, ...], bool]  # a raw frame's `values`, its `arrays` and its `standard`


class Labeller:
    """Interprets the frames of one file, and counts in `notes` what it found and took."""

    def __init__(self, settings: ReadingConfig, keep_unconverged: bool = False) -> None:
        self._settings = settings
        self._keep_unconverged = keep_unconverged
        # Frames mostly repeat one set of keys and of units, so each set is worked out once.
        self._matches: dict[_KeySet, MatchedKeys] = {}
        self._units: dict[tuple, FileUnits] = {}
        self._frames_by_key_set: Counter[_KeySet] = Counter()
        self._counts: dict[str, Counter[str]] = {name: Counter() for name in ("units", "named")}
        self._findings: Counter[Finding] = Counter()

    def notes(self) -> dict[str, Counter[str]]:
        """Return counts of the frames so far.

        They count the keys `present`, the key taken for each label and for the charge and spin, the `findings`, the
        `units` that the file states, and the quantities whose unit is `named` by anyone.
        """
        notes: dict[str, Counter[str]] = {name: Counter() for name in ("present", *CONVENTIONAL_KEYS, *STATE_KEYS)}
        for key_set, frames in self._frames_by_key_set.items():
            value_keys, array_keys, _ = key_set
            notes["present"].update(dict.fromkeys(value_keys + array_keys, frames))
            for quantity, keys in self._matches[key_set].items():
                if quantity in CONVENTIONAL_KEYS or quantity in STATE_KEYS:
                    notes[quantity][keys[0]] += frames
        notes["findings"] = Counter({finding.as_key(): frames for finding, frames in self._findings.items()})
        return notes | self._counts

    def interpret(self, raw: RawFrame) -> Frame:
        """Return the frame in eV and Å, or raise FrameError with what is wrong with it."""
        old_rules = self._settings.old_rules
        is_left_out = raw.unconverged and not self._keep_unconverged
        if is_left_out:  # its labels may well be NaN
            raw.values = {}
            raw.arrays = {}
        keys = self._matched_keys(raw)
        units = self._file_units(raw, keys)
        unwanted = self._note_findings(raw, keys, units)
        if unwanted:
            keys = {quantity: names for quantity, names in keys.items() if quantity not in unwanted}

        positions, cell = _geometry(raw, units.factors["length"])
        volume = cell_volume(cell) if any(raw.pbc.tolist()) else 0.0
        labels, weights = self._labels_and_weights(raw, keys, units.factors, volume)
        config_type = values.read_text("config_type", raw, keys)
        head = values.read_text("head", raw, keys).strip()
        if not old_rules:
            head = usual_spelling(head)
        frame = Frame(
            raw.numbers, positions, cell, raw.pbc, volume, labels, weights, config_type, raw.unconverged, head
        )
        if is_left_out:
            return frame
        if unwanted and not labels and not old_rules:
            frame.lost_labels = True
        frame.state = state = read_state(raw.values, keys, raw.numbers, raw.pbc)
        self._findings.update(unread_states(keys, state))
        return frame

    def _matched_keys(self, raw: RawFrame) -> MatchedKeys:
        key_set = (tuple(raw.values), tuple(raw.arrays), raw.standard)
        if key_set not in self._matches:
            self._matches[key_set] = match_keys(raw, self._settings.keys)
        self._frames_by_key_set[key_set] += 1
        return self._matches[key_set]

    def _file_units(self, raw: RawFrame, keys: MatchedKeys) -> FileUnits:
        """Return the units of the frame's numbers, and count them."""
        stated = {name: values.read_text(f"{name}_unit", raw, keys) for name in UNIT_KEYS if f"{name}_unit" in keys}
        case = (raw.standard, *stated.items())
        if case not in self._units:
            settings = self._settings if self._config_gives_units(raw) else ReadingConfig()
            self._units[case] = file_units(settings, stated)
        units = self._units[case]
        if units.taken:
            self._counts["units"].update(units.taken)
        if raw.standard:
            self._counts["named"].update(UNIT_KEYS.keys())
        elif units.known:
            self._counts["named"].update(sorted(units.known))
        return units

    def _config_gives_units(self, raw: RawFrame) -> bool:
        """Return whether units in the config apply. They do not once a reader has converted to eV and Å."""
        if not raw.standard:
            return True
        return raw.unconverted and isinstance(self._settings, FileSettings) and not self._settings.old_rules

    def _note_findings(self, raw: RawFrame, keys: MatchedKeys, units: FileUnits) -> set[str]:
        """Count the frame's findings, and return the names of the labels that they leave out."""
        findings = raw.findings + units.findings
        if PREDICTION_MARK in raw.values:
            findings += label_findings.about_predictions(keys, self._settings)
        if not findings:
            return set()
        findings = label_findings.in_force(findings, keys, self._settings.old_rules)
        self._findings.update(findings)
        return label_findings.quantities_left_out(findings)

    def _labels_and_weights(
        self, raw: RawFrame, keys: MatchedKeys, factors: dict[str, float], volume: float
    ) -> tuple[dict[str, Any], list[float]]:
        """Return the labels that the frame has, by target, and a weight for every target."""
        frame_weight = values.read_weight("weight", raw, keys)
        labels = {}
        weights = []
        for target in TARGETS:
            label = None
            quantity = target.name
            if target is STRESS:
                label, quantity = read_stress(
                    raw, keys, factors, volume, self._findings, keep_zeros=self._settings.old_rules
                )
            elif quantity in keys:
                label = values.read_label(target, raw, keys) * factors[quantity]
            weight = values.read_weight(f"{quantity}_weight", raw, keys)
            weights.append(frame_weight * weight)
            # MACE writes zeros for a missing label and gives that label a weight of zero.
            if label is None or not weight:
                continue
            if volume or not target.needs_cell:
                labels[target.name] = label
        return labels, weights


def _geometry(raw: RawFrame, length_factor: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and the cell in Å, once the atoms are checked."""
    atoms = len(raw.numbers)
    if not 0 < atoms <= MAX_ATOMS:
        raise FrameError(f"it has {atoms:,} atoms, and a frame may have from 1 to {MAX_ATOMS:,}. Remove it.")
    if not _ATOMIC_NUMBERS.issuperset(raw.numbers.tolist()):
        raise FrameError(f"an atom is no chemical element: {values.brief(np.unique(raw.numbers))}. Correct it.")
    if raw.positions.shape != (atoms, 3) or raw.cell.shape != (3, 3):
        raise FrameError(f"its positions have shape {raw.positions.shape} for {atoms} atoms. Write it again.")
    vectors = np.multiply(np.concatenate([raw.positions, raw.cell]), length_factor, dtype=float, order="C")
    if not np.abs(vectors).max() < _LARGEST_COORDINATE:
        raise FrameError("a position or cell vector is NaN, infinite or beyond 1e8 Å. Remove the frame.")
    return vectors[:-3], vectors[-3:]
