"""Symbolic arithmetic that can be differentiated, so that a formula is written for the values alone.

Nothing here knows a target language. `c/` and `triton/` walk the expressions and print one statement for each.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

Value: TypeAlias = "Expression | float"


class Expression:
    """An operation and its arguments, which are further expressions or numbers.

    The operations are "load" and those in `derivatives`. Equal expressions are one object, so a shared subexpression is
    computed once.
    """

    operation: str
    arguments: tuple[Any, ...]  # values, except for "load", which has a name, a phase and a position
    _existing: ClassVar[WeakValueDictionary[object, "Expression"]] = WeakValueDictionary()

    def __new__(cls, operation: str, *arguments: Any) -> "Expression":
        expression = super().__new__(cls)
        expression.operation, expression.arguments = operation, arguments
        return cls._existing.setdefault((operation, arguments), expression)

    @property
    def is_load(self) -> bool:
        return self.operation == "load"

    def __add__(self, other: Value) -> Value:
        return self if other == 0 else Expression("add", self, other)

    def __mul__(self, other: Value) -> Value:
        if other == 0:
            return 0.0
        if other == -1:
            return -self
        return self if other == 1 else Expression("multiply", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return self.arguments[0] if self.operation == "negate" else Expression("negate", self)

    def __sub__(self, other: Value) -> Value:
        return self + -other

    def __rsub__(self, other: float) -> Value:
        return -self + other

    def __truediv__(self, other: float) -> Value:
        return self * (1 / other)

    def derivatives(self) -> Sequence[Value]:
        """Return the derivative with respect to each argument."""
        match self.operation:
            case "add":
                return 1.0, 1.0
            case "multiply":
                return self.arguments[::-1]
            case "negate":
                return (-1.0,)
            case "inverse_root":
                return (-0.5 * self * self * self,)
            case "sigmoid":
                return (self * (1 - self),)
            case "tanh":
                return (1 - self * self,)
        raise ValueError(f"{self.operation} has no derivative")


def silu(value: Value) -> Value:
    return value * Expression("sigmoid", value)


def in_order(values: Iterable[Value]) -> list[Expression]:
    """Return all the expressions that `values` need, each once and after its arguments."""
    ordered = []
    seen = set()
    pending = [(value, False) for value in reversed(list(values))]
    while pending:
        value, arguments_done = pending.pop()
        if not isinstance(value, Expression):
            continue
        if arguments_done:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            pending.append((value, True))
            pending.extend((argument, False) for argument in reversed(value.arguments))
    return ordered


def pull_back(outputs: Sequence[Value], weights: Sequence[Value]) -> dict[Value, Value]:
    """Return the derivative of Σ weight × output with respect to every load, the weights held constant."""
    totals: dict[Value, Value] = {}
    for output, weight in zip(outputs, weights, strict=True):
        totals[output] = totals.get(output, 0.0) + weight
    for expression in reversed(in_order(outputs)):
        if not expression.is_load:
            total = totals.pop(expression, 0.0)
            for argument, derivative in zip(expression.arguments, expression.derivatives(), strict=True):
                if isinstance(argument, Expression):
                    totals[argument] = totals.get(argument, 0.0) + total * derivative
    return totals


def push_forward(outputs: Sequence[Value], tangents: Mapping[Value, Value]) -> list[Value]:
    """Return how fast the outputs change when the loads change at the rates in `tangents`."""
    rates = dict(tangents)
    for expression in in_order(outputs):
        if not expression.is_load:
            pairs = zip(expression.arguments, expression.derivatives(), strict=True)
            rates[expression] = sum((derivative * rates.get(argument, 0.0) for argument, derivative in pairs), 0.0)
    return [rates.get(output, 0.0) for output in outputs]


def substitute(output: Value, replacements: Mapping[Value, Value]) -> Value:
    """Return `output` with some loads replaced, and simplified where values become 0 or 1."""
    new = dict(replacements)
    for expression in in_order([output]):
        if not expression.is_load:
            first, *others = (new.get(argument, argument) for argument in expression.arguments)
            match expression.operation:
                case "add":
                    new[expression] = first + others[0]
                case "multiply":
                    new[expression] = first * others[0]
                case "negate":
                    new[expression] = -first
                case _:
                    new[expression] = Expression(expression.operation, first, *others)
    return new.get(output, output)
