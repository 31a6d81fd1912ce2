"""Heads: which one is meant when none is named, and refusing those that a model does not have."""

from collections.abc import Sequence

from hvdtrain.runtime.errors import InputError
from hvdtrain.targets import DEFAULT_HEAD

REPLAY_HEAD = "replay"  # keeps what a model knew before it was fine-tuned


def usual_spelling(head: str) -> str:
    """The head's name, with MACE's `Default` taken for `default`."""
    return DEFAULT_HEAD if head.lower() == DEFAULT_HEAD else head


def as_in_model(head: str, heads: Sequence[str]) -> str:
    """The head's name as a model with these heads spells it. Imported and older models may have `Default`."""
    if head in heads:
        return head
    return next((known for known in heads if usual_spelling(known) == usual_spelling(head)), head)


def usual_head(heads: Sequence[str]) -> str | None:
    """The only one, else `default`, else the only one that was not replayed."""
    trained = [head for head in heads if head != REPLAY_HEAD] or heads
    if len(trained) == 1:
        return trained[0]
    default = as_in_model(DEFAULT_HEAD, trained)
    return default if default in trained else None


def chosen_head(heads: Sequence[str], wanted: str | None, model: str, option: str) -> str:
    """`option` is how the user names a head, and `model` is the model in messages."""
    head = usual_head(heads) if wanted is None else as_in_model(wanted, heads)
    if head is None:
        raise InputError(f"{model} has the heads {', '.join(heads)}. Choose one with {option}.")
    if head not in heads:
        raise InputError(f"{model} has no head {head!r}. Choose from {', '.join(heads)} with {option}.")
    return head
