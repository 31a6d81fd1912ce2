"""Heads: which one is meant when none is named, and refusing those that a model does not have."""

from collections.abc import Sequence

from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import DEFAULT_HEAD

REPLAY_HEAD = "replay"  # keeps what a model knew before it was fine-tuned


def usual_spelling(head: str) -> str:
    """The head's name, with MACE's `Default` taken for `default`."""
    return DEFAULT_HEAD if head.lower() == DEFAULT_HEAD else head


def as_in_model(head: str, heads: Sequence[str]) -> str:
    """Return the head's name as a model with these heads spells it. Imported and older models may have `Default`."""
    if head in heads:
        return head
    for known in heads:
        if usual_spelling(known) == usual_spelling(head):
            return known
    return head


def usual_head(heads: Sequence[str]) -> str | None:
    """Return the head that is meant when none is named, or None if that is unclear.

    It is the only one, else `default`, else the only one that was not replayed.
    """
    trained = [head for head in heads if head != REPLAY_HEAD] or heads
    if len(trained) == 1:
        return trained[0]
    default = as_in_model(DEFAULT_HEAD, trained)
    return default if default in trained else None


def chosen_head(heads: Sequence[str], wanted: str | None, model: str, option: str) -> str:
    """Return the `wanted` head or the usual one, and refuse one that is not among `heads`.

    In messages, `model` names the model and `option` is how the user chooses a head.
    """
    head = usual_head(heads) if wanted is None else as_in_model(wanted, heads)
    if head is None:
        raise InputError(f"{model} has the heads {', '.join(heads)}. Choose one with {option}.")
    if head not in heads:
        raise InputError(f"{model} has no head {head!r}. Choose from {', '.join(heads)} with {option}.")
    return head
