"""The comment line of an extended XYZ frame."""

import re
from functools import lru_cache

import numpy as np

from hvdtrain.data.reading.frames import split_numbers
from hvdtrain.runtime.errors import FrameError

_QUOTED = r'"(?:[^"\\]++|\\.)*+"'
_VALUE = rf"""{_QUOTED}|'[^']*+'|\{{[^{{}}]*+\}}|\[(?:[^\[\]]|\[[^\[\]]*+\])*+\]|[^\s"]++"""
# Spaces may surround "=", but in `a= b=1` the value of a is empty.
_ENTRY = re.compile(rf"""({_QUOTED}|[^\s="]++)(?:\s*+(=)(?:\s++(?![^\s="]++\s*+=))?+({_VALUE})?)?|(\S)""")
_CONTINUATION = re.compile(r"[-+]?\.?\d.*|[TF]|[Tt]rue|[Ff]alse")
_SWITCHES = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}

PLAIN_PROPERTIES = "species:S:1:pos:R:3"


def parse_header(line: str) -> dict[str, str]:
    """Return the `key=value` entries, as text without their quotes."""
    if "=" not in line:
        return {}
    values: dict[str, str] = {}
    unquoted = None  # the key whose value goes on, as in `pbc=T T F`
    for key, equals, value, stray in _ENTRY.findall(line):
        if stray == '"':
            raise FrameError("a double quote in its comment line is never closed. Close it.")
        if not equals:
            if unquoted and _CONTINUATION.fullmatch(key):
                values[unquoted] += f" {key}"
            else:
                unquoted = None
            continue
        key = key.strip('"')
        quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
        value = value[1:-1] if quoted else value
        if "\\" in value:
            value = re.sub(r'\\(["\\])', r"\1", value)
        if values.setdefault(key, value) != value:
            raise FrameError(f"its comment line sets {key} twice, to {values[key][:40]} and {value[:40]}. Keep one.")
        unquoted = None if quoted else key
    return values


def take_structure(values: dict[str, str]) -> tuple[np.ndarray, np.ndarray, str]:
    """Remove and return the cell, the periodicity and the Properties entry, whatever their letter case."""
    entries: dict[str, str] = {}
    for key in list(values):
        name = key.lower()
        if name in ("lattice", "pbc", "properties"):
            value = values.pop(key)
            if entries.setdefault(name, value) != value:
                raise FrameError(f"its comment line sets {key} twice. Keep one.")
    cell = np.zeros((3, 3))
    if "lattice" in entries:
        try:
            cell = np.array(split_numbers(entries["lattice"]), dtype=float).reshape(3, 3)
        except ValueError:
            raise FrameError(
                f"Lattice is {entries['lattice'][:120]!r}, but must be nine numbers. Correct it."
            ) from None
    elif "pbc" not in entries:
        _refuse_misnamed_cell(values)
    pbc = _periodicity(entries["pbc"]) if "pbc" in entries else np.full(3, bool(cell.any()))
    return cell, pbc, entries.get("properties", PLAIN_PROPERTIES)


def _refuse_misnamed_cell(values: dict[str, str]) -> None:
    misnamed = [key for key in values if key.lower() in ("cell", "box")]
    if misnamed:
        raise FrameError(
            f"it has {misnamed[0]}= but no Lattice=, so it would be read as a molecule. Rename it, or set pbc."
        )


@lru_cache(maxsize=64)
def _periodicity(text: str) -> np.ndarray:
    words = re.sub(r"[\[\]{},]", " ", text.lower()).split()
    if len(words) not in (1, 3) or not _SWITCHES.keys() >= set(words):
        raise FrameError(f'pbc is {text[:40]!r}, but must be like "T T F". Correct it.')
    return np.resize([_SWITCHES[word] for word in words], 3)


@lru_cache(maxsize=64)
def column_spans(properties: str) -> dict[str, tuple[int, int]]:
    """Return each per-atom property's first column and the one after its last."""
    fields = properties.strip().split(":")
    spans = {}
    start = 0
    for place in range(0, len(fields), 3):
        name, *declaration = fields[place : place + 3]
        match = re.fullmatch(r"[SRILsril]:([1-9]\d{0,4})", ":".join(declaration))
        if not match or name in spans:
            raise FrameError(
                f"Properties is {properties[:120]!r}, but must be name:type:columns for each property, once, as in "
                f"{PLAIN_PROPERTIES}:forces:R:3. Correct it."
            )
        end = start + int(match[1])
        spans[name] = (start, end)
        start = end
    return spans
