"""The data below a folder."""

from pathlib import Path

from hvdtrain.data.reading import formats
from hvdtrain.data.reading.codes.vasp import runs
from hvdtrain.data.reading.sets import deepmd

_NEVER_DATA = ("vaspout.h5", "vaspwave.h5", "vaspin.h5")  # VASP 6 writes them beside its text output


def search_folder(folder: Path, old_rules: bool = False) -> tuple[list[Path], list[Path]]:
    """What to read, in a fixed order, and the files that were passed over."""
    taken: list[Path] = []
    skipped: list[Path] = []
    visited = set()

    def visit(here: Path) -> None:
        if here.resolve() in visited:  # links can form a loop
            return
        visited.add(here.resolve())
        if deepmd.is_system(here):
            taken.append(here)
            return
        entries = sorted(entry for entry in here.iterdir() if not entry.name.startswith("."))
        data, repeats = set[Path](), set[Path]()
        for entry in filter(Path.is_file, entries):
            kind = formats.format_if_readable(entry)
            if entry.name in _NEVER_DATA:
                continue
            if (kind and kind.distinctive) or formats.format_by_name(entry):
                data.add(entry)
                repeats.update(kind.supersedes(entry) if kind else ())
                if kind and old_rules:
                    repeats.update(runs.hidden_under_old_rules(entry, kind.name))
        for entry in entries:
            if entry.is_dir():
                visit(entry)
            else:
                (taken if entry in data and entry not in repeats else skipped).append(entry)

    visit(folder)
    return taken, skipped
