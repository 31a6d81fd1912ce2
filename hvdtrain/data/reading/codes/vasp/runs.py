"""What the files of a VASP run have in common, and which of them repeat one another."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from ase.units import GPa

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import opening
from hvdtrain.runtime.text import USER_TEXT

KBAR = 0.1 * GPa
SIGMA_0 = "energy_sigma_0"
NO_DFT_STEP = (
    "it holds no finished DFT step: the run was cut short or aborted before its first, or only applied a "
    "machine-learned force field. Repeat the calculation or leave the file out."
)

_DEFAULT_EDIFF = 1e-4
_PRECEDENCE = ("vasprun", "outcar", "ml_abn", "ml_ab")
_KIND = re.compile("|".join(_PRECEDENCE))
_NO_DFT = re.compile(r"^[^#!\n]*ML_(MODE\W+(run|refit|select)|ISTART\W+[234])", re.IGNORECASE | re.MULTILINE)


def stress_from_kbar(pressure: Sequence[float]) -> np.ndarray:
    """From VASP's XX YY ZZ XY YZ ZX, positive in compression."""
    return -np.array(pressure)[[0, 1, 2, 4, 5, 3]] * KBAR


def energy_labels(free_energy: float, at_sigma_0: float, settings: ReadingConfig) -> dict[str, Any]:
    """A step's energies by key. With smearing, the forces and the stress are derivatives of the free energy."""
    energy = at_sigma_0 if settings.old_rules else free_energy
    return {"energy": energy, "free_energy": free_energy, SIGMA_0: at_sigma_0}


def ran_out(iterations: int, nelm: float, changes: Sequence[float], ediff: float) -> bool:
    """Whether an SCF loop stopped at NELM with the energy still changing. It may also converge in its last iteration.

    EDIFF = 0 asks for exactly NELM iterations, so such a loop is held to the default.
    """
    limit = ediff or _DEFAULT_EDIFF
    return iterations >= nelm and not (changes and all(abs(change) <= limit for change in changes))


def outputs_without_dft(training_file: Path) -> list[Path]:
    """The outputs beside a training file of a run that only fitted or applied the force field."""
    return [output for output in beside(training_file, "outcar", "vasprun") if _has_no_dft(output)]


def overlapping(training_file: Path) -> list[Path]:
    """The files beside a training file that may have some of its steps, and come before it.

    ML_ABN holds the steps that a run chose to learn, mostly after those of the ML_AB that it started from.
    """
    files = _listing(training_file.parent, training_file.parent.stat().st_mtime_ns)
    kind, run = _kind_and_run(training_file.name)
    if kind not in ("ml_abn", "ml_ab"):
        kind = "ml_ab"
    earlier = []
    for (other_kind, other_run), paths in files.items():
        if other_kind and (_PRECEDENCE.index(other_kind), other_run) < (_PRECEDENCE.index(kind), run):
            earlier += paths
    return sorted(path for path in earlier if path != training_file)


def hidden_under_old_rules(path: Path, format_name: str) -> list[Path]:
    """The training files that hvdtrain 0.2 passed over beside this file, whatever steps they held."""
    if format_name in ("VASP OUTCAR", "VASP vasprun.xml") and not _has_no_dft(path):
        return beside(path, "ml_ab", "ml_abn")
    if format_name == "VASP ML_AB" and _kind_and_run(path.name)[0] == "ml_abn":
        return beside(path, "ml_ab")
    return []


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
