"""Refusing a job whose ranks were given different things to do."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hvdtrain.runtime.errors import InputError, Interruption
from hvdtrain.runtime.ranks import Ranks

T = TypeVar("T")

_CURE = "Make that the same on every host, best by using one copy that all of them can see."
_LONGEST_VALUE = 200  # characters
_MOST_NAMED = 8


def require_agreement(ranks: Ranks, facts: Mapping[str, Any], cure: str = _CURE) -> None:
    """Raise on every rank unless all have the same `facts`, which are JSON values under names fit for a message."""
    if ranks.size > 1:
        require_equal(ranks.gather(dict(facts)), cure)


def require_equal(facts_by_rank: Sequence[Mapping[str, Any]], cure: str = _CURE) -> None:
    """The same check, for facts that have been gathered already."""
    names: dict[str, Any] = {}
    for facts in facts_by_rank:
        names.update(facts)
    for name in names:
        holders = defaultdict(list)
        for rank, facts in enumerate(facts_by_rank):
            value = json.dumps(facts[name], sort_keys=True) if name in facts else "not set"
            holders[value].append(rank)
        if len(holders) > 1:
            sides = [f"{value:.{_LONGEST_VALUE}} on {named_ranks(group)}" for value, group in holders.items()]
            raise InputError(f"The ranks disagree: {name} is {', but '.join(sides[:_MOST_NAMED])}. {cure}")


def named_ranks(numbers: Sequence[int]) -> str:
    """Words such as `rank 1` or `ranks 2, 3`."""
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    listed = ", ".join(map(str, numbers[:_MOST_NAMED]))
    if len(numbers) > _MOST_NAMED:
        return f"ranks {listed} and {len(numbers) - _MOST_NAMED} more"
    return f"ranks {listed}"


def together(ranks: Ranks, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If one rank is interrupted or refuses its input, all do."""
    outcome: dict[str, Any]
    try:
        outcome = {"result": work()}
    except Interruption as interruption:
        outcome = {"reason": str(interruption)}
    except InputError as error:
        outcome = {"refusal": str(error)}
    outcomes = ranks.gather(outcome)
    refusals = [outcome.get("refusal") for outcome in outcomes]
    refusal = next(filter(None, refusals), None)
    if refusal and all(refusals):
        raise InputError(refusal)
    if refusal:
        refusing = [rank for rank, message in enumerate(refusals) if message == refusal]
        raise InputError(f"On {named_ranks(refusing)}: {refusal}")
    for outcome in outcomes:
        if "reason" in outcome:
            raise Interruption(outcome["reason"])
    return [outcome["result"] for outcome in outcomes]
