"""What the files of a VASP run have in common, and which of them repeat one another."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from ase.units import GPa

from hvdtrain.data.readers import opening
from hvdtrain.runtime.text import USER_TEXT

KBAR = 0.1 * GPa
NO_DFT_STEP = (
    "it holds no finished DFT step: the run was cut short or aborted before its first, or only applied a "
    "machine-learned force field. Repeat the calculation or leave the file out."
)

_DEFAULT_EDIFF = 1e-4
_KIND = re.compile(r"outcar|vasprun|ml_abn|ml_ab")
_NO_DFT = re.compile(r"^[^#!\n]*ML_(MODE\W+(run|refit|select)|ISTART\W+[234])", re.IGNORECASE | re.MULTILINE)


def stress_from_kbar(pressure: Sequence[float]) -> np.ndarray:
    """From VASP's XX YY ZZ XY YZ ZX, positive in compression."""
    return -np.array(pressure)[[0, 1, 2, 4, 5, 3]] * KBAR


def ran_out(iterations: int, nelm: float, changes: Sequence[float], ediff: float) -> bool:
    """Whether an SCF loop stopped at NELM with the energy still changing. It may also converge in its last iteration.

    EDIFF = 0 asks for exactly NELM iterations, so such a loop is held to the default.
    """
    limit = ediff or _DEFAULT_EDIFF
    return iterations >= nelm and not (changes and all(abs(change) <= limit for change in changes))


def repeated_by_output(path: Path, *kinds: str) -> list[Path]:
    """The training files beside an output hold some of its DFT steps, and those of the runs before it."""
    return beside(path, *kinds) + ([] if _has_no_dft(path) else beside(path, "ml_ab", "ml_abn"))


def repeated_by_training_file(path: Path) -> list[Path]:
    older = beside(path, "ml_ab") if _kind_and_run(path.name)[0] == "ml_abn" else []
    return older + [output for output in beside(path, "outcar", "vasprun") if _has_no_dft(output)]


def beside(path: Path, *kinds: str) -> list[Path]:
    """The same run's files of these kinds: OUTCAR.relax1.gz goes with vasprun.xml.relax1, and not with vasprun.xml."""
    files = _listing(path.parent, path.parent.stat().st_mtime_ns)
    run = _kind_and_run(path.name)[1]
    return [file for kind in kinds for file in files.get((kind, run), ()) if file != path]


@lru_cache(maxsize=1)  # a folder may hold thousands of outputs, and each asks
def _listing(folder: Path, modified: int) -> dict[tuple[str, str], list[Path]]:
    files = defaultdict(list)
    for file in folder.iterdir():
        files[_kind_and_run(file.name)].append(file)
    return files


def _kind_and_run(name: str) -> tuple[str, str]:
    name = re.sub(r"\.xml|\.(gz|bz2|xz)$", "", name.lower())
    kind = _KIND.search(name)
    return kind[0] if kind else "", _KIND.sub("", name, count=1).strip("._-")


def _has_no_dft(output: Path) -> bool:
    try:
        return bool(_NO_DFT.search(opening.head(output).decode(USER_TEXT)))
    except opening.READ_ERRORS:
        return False  # its reader says why
