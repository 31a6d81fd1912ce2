"""What a model must not be used for, given how it was trained. Its file keeps these caveats."""

from collections.abc import Iterable
from typing import Literal, TypedDict

# These names are part of the model format.
Kind = Literal[
    "no_free_atoms",
    "inexact_free_atoms",
    "undetermined_reference",
    "borrowed_reference",
    "other_zero_of_energy",
    "no_energy_labels",
    "no_force_labels",
    "mixed_charge",
    "mixed_spin",
    "unconverged_labels",
    "predicted_labels",
    "not_retrained",
    "distant_core",
    "no_validation",
    "unrecorded",
]

_MOST_ELEMENTS_NAMED = 10
_TEXTS: dict[Kind, str] = {
    "no_free_atoms": (
        "Training had no free atoms of {elements}, so the energies of lone atoms, and dissociation and cohesive "
        "energies, mean nothing. If you need them, add isolated atoms and stretched bonds to data.train."
    ),
    "inexact_free_atoms": (
        "This network can give a lone atom another energy than its reference energy. For dissociation and cohesive "
        "energies, subtract the free atoms' energies that you gave, and not the model's."
    ),
    "undetermined_reference": (
        "The training frames left the reference energies of {elements} undetermined, so energies cannot be compared "
        "between compositions. If you need that, give data.reference_energies."
    ),
    "borrowed_reference": (
        "No training frame had {elements}. Those reference energies are another head's, so energies with those "
        "elements can be far off."
    ),
    "other_zero_of_energy": (
        "Fine-tuning moved the zero of energy, but not for {elements}, which its frames lacked. Energies with those "
        "elements cannot be compared with the others'."
    ),
    "no_energy_labels": "It was not trained on energies, so only those of closely related structures can be compared.",
    "no_force_labels": "It was not trained on forces, so its forces can be poor even where its energies are good.",
    "mixed_charge": (
        "The training frames differed in total charge. The model sees only the atoms, so it blends the charge states "
        "of one structure."
    ),
    "mixed_spin": (
        "The training frames differed in spin. The model sees only the atoms, so it blends the spin states of one "
        "structure."
    ),
    "unconverged_labels": "It was trained on frames whose SCF cycle had not converged.",
    "predicted_labels": "Some of its labels were another model's predictions, so it also has that model's errors.",
    "not_retrained": (
        "Fine-tuning had no frames with {elements}, so the model may have forgotten them. Check it before you use it "
        "for those elements."
    ),
    "distant_core": (
        "Nothing is known of the distances at which the first model was trained on {elements}. For those elements, "
        "the repulsive core acts only in violent collisions, and leaves other holes open."
    ),
    "no_validation": "Training had no validation frames, so nothing measured its errors on unseen frames.",
    "unrecorded": "It comes from a release that recorded no caveats, so there may be some that are not listed.",
}


class Caveat(TypedDict):
    """One limit to the use of a model, as its file stores it."""

    kind: Kind
    head: str | None  # None if it holds for all
    elements: list[str]  # empty if it is not about elements


def caveat(kind: Kind, head: str | None = None, elements: Iterable[str] = ()) -> Caveat:
    return Caveat(kind=kind, head=head, elements=list(elements))


def caveat_text(entry: Caveat, name_head: bool) -> str:
    """Return the caveat in whole sentences. With `name_head`, they begin with the head that it is about."""
    elements = ", ".join(entry["elements"][:_MOST_ELEMENTS_NAMED])
    if len(entry["elements"]) > _MOST_ELEMENTS_NAMED:
        elements += f" and {len(entry['elements']) - _MOST_ELEMENTS_NAMED} more"
    text = _TEXTS[entry["kind"]].format(elements=elements)
    if name_head and entry["head"] is not None:
        return f"Head {entry['head']}: {text}"
    return text
