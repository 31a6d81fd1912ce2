"""Finding the data files below a folder."""

from pathlib import Path

from hvdtrain.data.reading import formats
from hvdtrain.data.reading.codes.vasp import runs
from hvdtrain.data.reading.sets import deepmd

_NEVER_DATA = ("vaspout.h5", "vaspwave.h5", "vaspin.h5")  # VASP 6 writes them beside its text output


def search_folder(folder: Path, old_rules: bool = False) -> tuple[list[Path], list[Path]]:
    """Return what to read below a folder, in a fixed order, and the files that were passed over."""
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
        data_files = _data_files(entries, old_rules)
        for entry in entries:
            if entry.is_dir():
                visit(entry)
            elif entry in data_files:
                taken.append(entry)
            else:
                skipped.append(entry)

    visit(folder)
    return taken, skipped


def _data_files(entries: list[Path], old_rules: bool) -> set[Path]:
    """Return those of one folder's entries that are data files, without those that another supersedes."""
    data_files = set()
    superseded = set()
    for entry in entries:
        if not entry.is_file() or entry.name in _NEVER_DATA:
            continue
        file_format = formats.format_if_readable(entry)
        is_data_by_content = file_format is not None and file_format.distinctive
        if not is_data_by_content and not formats.format_by_name(entry):
            continue
        data_files.add(entry)
        if file_format is None:
            continue
        superseded.update(file_format.supersedes(entry))
        if old_rules:
            superseded.update(runs.hidden_under_old_rules(entry, file_format.name))
    return data_files - superseded
