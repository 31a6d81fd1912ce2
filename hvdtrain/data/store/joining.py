"""Turning the parts that ranks have parsed into a finished store."""

import json
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from hvdtrain.data.store.checksums import write_checksums
from hvdtrain.data.store.parsing import FileSlice
from hvdtrain.data.store.tables import INDEX_ROW, TABLES, Names
from hvdtrain.runtime.files import explained_write, flush_to_disk

_COPY_BYTES = INDEX_ROW.itemsize * 16_384


def join_into_store(
    build_directory: Path,
    folder: Path,
    slices: list[FileSlice],
    results: dict[int, dict[str, Any]],
    files: int,
    unreadable: dict[int, str],
) -> None:
    """Join the parsed slices into the store `folder`, in input order, so that it is the same whoever parsed what.

    `results` has what `parse_slice` returned, by the slice's place. The store appears complete or not at all.
    """
    frames = [0] * files
    notes: list[dict[str, Counter[str]]] = [defaultdict(Counter) for _ in range(files)]
    finished = build_directory / "store"
    with explained_write(folder):
        finished.mkdir()
        with ExitStack() as stack:
            tables: dict[str, BinaryIO] = {
                name: stack.enter_context((finished / f"{name}.bin").open("wb")) for name in TABLES
            }
            joiner = _Joiner(build_directory, tables)
            for place, file_slice in enumerate(slices):
                if file_slice.source in unreadable:
                    continue
                result = results[place]
                frames[file_slice.source] += result["frames"]
                for topic, counts in result["notes"].items():
                    notes[file_slice.source][topic].update(counts)
                joiner.append(result)
        about = {"frames": frames, "names": joiner.names.as_lists(), "notes": notes}
        (finished / "about.json").write_text(json.dumps(about | {"unreadable": list(unreadable.items())}))
        write_checksums(finished)
        for path in finished.iterdir():
            flush_to_disk(path)
        flush_to_disk(finished)
        finished.rename(folder)


class _Joiner:
    """Copies slices' rows to the end of a store's tables, and numbers their names and atoms for the whole store."""

    def __init__(self, build_directory: Path, tables: dict[str, BinaryIO]) -> None:
        self.names = Names()
        self._build_directory = build_directory
        self._tables = tables
        self._atoms = 0

    def append(self, result: dict[str, Any]) -> None:
        new_numbers = {column: np.array(self.names.numbers(column, names)) for column, names in result["names"].items()}
        for name, (start, end) in result["spans"].items():
            with (self._build_directory / f"{result['part']}.{name}").open("rb") as part:
                part.seek(start)
                for offset in range(start, end, _COPY_BYTES):
                    block = bytearray(part.read(min(_COPY_BYTES, end - offset)))
                    if name == "index":
                        self._renumber(np.frombuffer(block, dtype=INDEX_ROW), new_numbers)
                    self._tables[name].write(block)

    def _renumber(self, rows: np.ndarray, new_numbers: dict[str, np.ndarray]) -> None:
        for column, numbers in new_numbers.items():
            rows[column] = numbers[rows[column]]
        rows["first_atom"] = self._atoms + np.cumsum(rows["atoms"]) - rows["atoms"]
        self._atoms += int(rows["atoms"].sum())
