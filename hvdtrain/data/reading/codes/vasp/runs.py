"""What the files of a VASP run have in common, and which of them repeat one another."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from ase.units import GPa

from hvdtrain.config.schema import ReadingConfig
from hvdtrain.data.reading import opening
from hvdtrain.data.reading.codes.steps import Step
from hvdtrain.runtime.text import decoded

KBAR = 0.1 * GPa
SIGMA_0 = "energy_sigma_0"
NO_DFT_STEP = (
    "it holds no finished DFT step: the run was cut short or aborted before its first, or only applied a "
    "machine-learned force field. Repeat the calculation or leave the file out."
)

_DEFAULT_EDIFF = 1e-4
_PRECEDENCE = ("vasprun", "outcar", "ml_abn", "ml_ab")
_STEM = re.compile("|".join(_PRECEDENCE))
_NO_DFT = re.compile(r"^[^#!\n]*ML_(MODE\W+(run|refit|select)|ISTART\W+[234])", re.IGNORECASE | re.MULTILINE)


def stress_from_kbar(pressure: Sequence[float]) -> np.ndarray:
    """Return the stress in eV/Å³ for VASP's XX YY ZZ XY YZ ZX, which are positive in compression."""
    return -np.array(pressure)[[0, 1, 2, 4, 5, 3]] * KBAR


def set_energies(step: Step, free_energy: float, at_sigma_0: float, settings: ReadingConfig) -> None:
    """Give a step its energies. With smearing, the forces and the stress are derivatives of the free energy."""
    step.energy = at_sigma_0 if settings.old_rules else free_energy
    step.other_energies = {"free_energy": free_energy, SIGMA_0: at_sigma_0}


def ran_out(iterations: int, nelm: float, changes: Sequence[float], ediff: float) -> bool:
    """Return whether an SCF loop stopped at NELM with the energy still changing, and did not converge just then.

    EDIFF = 0 asks for exactly NELM iterations, so such a loop is held to the default.
    """
    limit = ediff or _DEFAULT_EDIFF
    is_settled = bool(changes) and all(abs(change) <= limit for change in changes)
    return iterations >= nelm and not is_settled


def outputs_without_dft(training_file: Path) -> list[Path]:
    """Return the outputs beside a training file of a run that only fitted or applied the force field."""
    return [output for output in beside(training_file, "outcar", "vasprun") if _has_no_dft(output)]


def overlapping(training_file: Path) -> list[Path]:
    """Return the files beside a training file that may have some of its steps, and come before it.

    ML_ABN holds the steps that a run chose to learn, mostly after those of the ML_AB that it started from.
    """
    files = _listing(training_file.parent, training_file.parent.stat().st_mtime_ns)
    stem, run = _stem_and_run(training_file.name)
    if stem not in ("ml_abn", "ml_ab"):
        stem = "ml_ab"
    earlier = []
    for (other_stem, other_run), paths in files.items():
        if other_stem and (_PRECEDENCE.index(other_stem), other_run) < (_PRECEDENCE.index(stem), run):
            earlier += paths
    return sorted(path for path in earlier if path != training_file)


def hidden_under_old_rules(path: Path, format_name: str) -> list[Path]:
    """Return the training files that hvdtrain 0.2 passed over beside this file, whatever steps they held."""
    if format_name in ("VASP OUTCAR", "VASP vasprun.xml") and not _has_no_dft(path):
        return beside(path, "ml_ab", "ml_abn")
    if format_name == "VASP ML_AB" and _stem_and_run(path.name)[0] == "ml_abn":
        return beside(path, "ml_ab")
    return []


def beside(path: Path, *stems: str) -> list[Path]:
    """Return the same run's files with these stems. OUTCAR.relax1.gz goes with vasprun.xml.relax1, not vasprun.xml."""
    files = _listing(path.parent, path.parent.stat().st_mtime_ns)
    _, run = _stem_and_run(path.name)
    siblings: list[Path] = []
    for stem in stems:
        siblings += files.get((stem, run), [])
    return [file for file in siblings if file != path]


@lru_cache(maxsize=1)  # a folder may hold thousands of outputs, and each asks
def _listing(folder: Path, modified: int) -> dict[tuple[str, str], list[Path]]:
    """Return a folder's files by their stem and run. The time `modified` only renews the cache."""
    files = defaultdict(list)
    for file in folder.iterdir():
        files[_stem_and_run(file.name)].append(file)
    return files


def _stem_and_run(name: str) -> tuple[str, str]:
    """Return which of VASP's files a name stands for, if any, and the rest of the name, which tells runs apart."""
    name = re.sub(r"\.xml|\.(gz|bz2|xz)$", "", name.lower())
    match = _STEM.search(name)
    stem = match[0] if match else ""
    return stem, _STEM.sub("", name, count=1).strip("._-")


def _has_no_dft(output: Path) -> bool:
    try:
        return bool(_NO_DFT.search(decoded(opening.head(output))))
    except opening.READ_ERRORS:
        return False  # its reader says why
