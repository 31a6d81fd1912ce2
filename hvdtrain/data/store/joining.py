"""Turning the parts that ranks have parsed into a finished store."""

import json
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.store.checksums import write_checksums
from hvdtrain.data.store.parsing import Piece
from hvdtrain.data.store.tables import INDEX_ROW, NAMED_COLUMNS, TABLES
from hvdtrain.runtime.files import explained_write, flush_to_disk

_COPY_BYTES = INDEX_ROW.itemsize * 16_384


def publish(
    build_directory: Path,
    folder: Path,
    pieces: list[Piece],
    results: dict[int, dict[str, Any]],
    files: int,
    unreadable: dict[int, str],
) -> None:
    """Join the ranks' parts in input order, so that the store is the same whoever parsed what."""
    frames = [0] * files
    notes: list[dict[str, Counter[str]]] = [defaultdict(Counter) for _ in range(files)]
    names: dict[str, dict[str, int]] = {column: {} for column in NAMED_COLUMNS}
    atoms = 0
    finished = build_directory / "store"
    with explained_write(folder), ExitStack() as stack:
        finished.mkdir()
        tables = {name: stack.enter_context((finished / f"{name}.bin").open("wb")) for name in TABLES}
        for place, piece in enumerate(pieces):
            if piece.source in unreadable:
                continue
            result = results[place]
            frames[piece.source] += result["frames"]
            for topic, counts in result["notes"].items():
                notes[piece.source][topic].update(counts)
            renumbered = {
                column: np.array([known.setdefault(name, len(known)) for name in result["names"][column]])
                for column, known in names.items()
            }
            for name, (start, end) in result["spans"].items():
                with (build_directory / f"{result['part']}.{name}").open("rb") as part:
                    part.seek(start)
                    for offset in range(start, end, _COPY_BYTES):
                        block = bytearray(part.read(min(_COPY_BYTES, end - offset)))
                        if name == "index":
                            rows = np.frombuffer(block, dtype=INDEX_ROW)
                            for column, places in renumbered.items():
                                rows[column] = places[rows[column]]
                            rows["first_atom"] = atoms + np.cumsum(rows["atoms"]) - rows["atoms"]
                            atoms += int(rows["atoms"].sum())
                        tables[name].write(block)
        stack.close()
        about = {"frames": frames, "names": {column: list(known) for column, known in names.items()}, "notes": notes}
        (finished / "about.json").write_text(json.dumps(about | {"unreadable": list(unreadable.items())}))
        write_checksums(finished)
        for path in (*finished.iterdir(), finished):
            flush_to_disk(path)
        finished.rename(folder)
