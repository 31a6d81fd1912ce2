"""Refusing a job whose ranks were given different things to do."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from hvdtrain.runtime.errors import InputError, Interruption
from hvdtrain.runtime.ranks import Ranks

T = TypeVar("T")

_CURE = "Make that the same on every host, best by using one copy that all of them can see."
_LONGEST_VALUE = 200  # characters
_MOST_NAMED = 8


class Gathering(Protocol):
    """Processes that can learn each other's JSON values: the ranks of a job, or those of LAMMPS."""

    def gather(self, value: Any, /) -> list[Any]: ...


def require_agreement(ranks: Ranks, facts: Mapping[str, Any], cure: str = _CURE) -> None:
    """Raise on every rank unless all have the same `facts`, which are JSON values under names fit for a message."""
    if ranks.size > 1:
        require_equal(ranks.gather(dict(facts)), cure)


def require_equal(facts_by_rank: Sequence[Mapping[str, Any]], cure: str = _CURE) -> None:
    """Raise unless the facts that have been gathered from the ranks are all the same."""
    all_facts: dict[str, Any] = {}
    for facts in facts_by_rank:
        all_facts.update(facts)
    for name in all_facts:
        ranks_by_value = defaultdict(list)
        for rank, facts in enumerate(facts_by_rank):
            value = json.dumps(facts[name], sort_keys=True) if name in facts else "not set"
            ranks_by_value[value].append(rank)
        if len(ranks_by_value) > 1:
            sides = [f"{value:.{_LONGEST_VALUE}} on {named_ranks(group)}" for value, group in ranks_by_value.items()]
            raise InputError(f"The ranks disagree: {name} is {', but '.join(sides[:_MOST_NAMED])}. {cure}")


def named_ranks(numbers: Sequence[int]) -> str:
    """Return words such as `rank 1` or `ranks 2, 3`."""
    if len(numbers) == 1:
        return f"rank {numbers[0]}"
    listed = ", ".join(map(str, numbers[:_MOST_NAMED]))
    if len(numbers) > _MOST_NAMED:
        return f"ranks {listed} and {len(numbers) - _MOST_NAMED} more"
    return f"ranks {listed}"


def together(ranks: Gathering, work: Callable[[], T]) -> list[T]:
    """Do `work` on every rank and return all the results. If one is interrupted or refuses its input, all do."""
    outcome: dict[str, Any]
    try:
        outcome = {"result": work()}
    except Interruption as interruption:
        outcome = {"reason": str(interruption)}
    except InputError as error:
        outcome = {"refusal": str(error)}
    outcomes = ranks.gather(outcome)
    refusals = {rank: outcome["refusal"] for rank, outcome in enumerate(outcomes) if "refusal" in outcome}
    if refusals:
        raise InputError(_first_refusal(refusals, len(outcomes)))
    reasons = [outcome["reason"] for outcome in outcomes if "reason" in outcome]
    if reasons:
        raise Interruption(reasons[0])
    return [outcome["result"] for outcome in outcomes]


def _first_refusal(refusals: Mapping[int, str], rank_count: int) -> str:
    """Return the message of the first rank that refuses. Unless all refuse, it names the ranks that gave it."""
    first_message = refusals[min(refusals)]
    if len(refusals) == rank_count:
        return first_message
    refusing_ranks = [rank for rank, message in refusals.items() if message == first_message]
    return f"On {named_ranks(refusing_ranks)}: {first_message}"
