"""The LAMMPS commands that would give a wrong result, since the model is a fix and not a pair style."""

import re
from itertools import pairwise

_ACCELERATOR = re.compile(r"/(gpu|intel|kk|kk/device|kk/host|omp|opt)$")
_FIXES = re.compile(
    r"gcmc|gemc|widom|sgcmc|hmc|charge/regulation|(bond|mol|neighbor)/swap|adapt(/fep)?|alchemy|numdiff(/virial)?"
)
_PAIR_COMPUTES = re.compile(
    r"group/group|.*/tally|pair|pair/local|fep(/ta)?|ti|born/matrix|fabric"
    r"|stress/(mop|mop/profile|cartesian|cylinder|spherical)|pressure/cylinder"
)
_OTHER_TERMS = ("pair_style", "bond_style", "angle_style", "dihedral_style", "improper_style", "kspace_style")

OVERLAY = "To add such forces on purpose, first give `pair_style hybrid/overlay` and its styles, or `zero 2.0` as one."
# The commands that `problem_with` looks into, whose variables must be expanded for it.
SCREENED = (
    *_OTHER_TERMS,
    "fix",
    "fix_modify",
    "compute",
    "neigh_modify",
    "special_bonds",
    "dimension",
    "kim",
    "kim_interactions",
)


def style_of(word: str) -> str:
    """Return a style's name without the suffix of an accelerator package."""
    return _ACCELERATOR.sub("", word)


def problem_with(words: list[str], has_overlay: bool) -> str | None:
    """Return the rest of a sentence on why this command is refused, with the cure, or None if it is fine."""
    match words:
        case ["fix", _, _, style, *_] if _FIXES.fullmatch(style_of(style)):
            return (
                "works out energies or forces in a way that leaves out the model. Remove it. Monte Carlo moves that "
                "exchange atoms can be made with `fix atom/swap`, and others in ASE with hvdtrain.Calculator."
            )
        case ["compute", _, _, style, *arguments]:
            return _problem_with_compute(style_of(style), arguments, has_overlay)
        case ["neigh_modify", *arguments] if _excludes_pairs(arguments):
            return "has no effect on the model, which sees all atoms within its cutoff. Remove `exclude`."
        case ["special_bonds", *arguments] if not has_overlay and not _keeps_all_pairs(arguments):
            return "has no effect on the model, which sees bonded atoms like any others. Remove it."
        case ["fix_modify", "hvdtrain", *arguments] if not set(arguments) <= {"energy", "virial", "yes"}:
            return "would leave the model out of the energy or the pressure. Remove it."
        case ["dimension", "2"]:
            return "does not reach the model, which would see the periodic images along z. Use dimension 3."
        case ["kim", "interactions", *_] | ["kim_interactions", *_]:
            return "would add another potential to the model. Remove it."
        case ["pair_style", style, *_] if style_of(style) == "hybrid/overlay":
            return None
        case [name, style, *_] if name in _OTHER_TERMS and style_of(style) not in ("zero", "none"):
            if name == "pair_style" or not has_overlay:
                return f"would add its forces to the model's. Remove it and its coefficients. {OVERLAY}"
    return None


def _problem_with_compute(style: str, arguments: list[str], has_overlay: bool) -> str | None:
    if style in ("heat/flux", "centroid/stress/atom"):
        return "needs each atom's virial in a form that a many-body model does not give. Remove it."
    if style == "pair" and has_overlay:  # it names the style that it is about
        return None
    if _PAIR_COMPUTES.fullmatch(style):
        return "sums over the pairs of a pair style, and would leave out the model. Remove it."
    is_sum_of_terms = style in ("pe", "pe/atom", "pressure", "stress/atom")
    if is_sum_of_terms and "pair" in arguments and not {"fix", "virial"} & set(arguments):
        return "would leave out the model, which LAMMPS counts as a fix. Add the keyword `fix`."
    return None


def _excludes_pairs(arguments: list[str]) -> bool:
    return any(word == "exclude" and next_word != "none" for word, next_word in pairwise(arguments))


def _keeps_all_pairs(arguments: list[str]) -> bool:
    return all(re.fullmatch(r"lj|coul|lj/coul|angle|dihedral|yes|no|1(\.0*)?", word) for word in arguments)
