"""Symbolic arithmetic that can be differentiated, so that only the forward formula of a kernel is written.

Nothing here knows a target language. A generator walks the expressions and prints one statement for each.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

Value: TypeAlias = "Expression | float"


class Expression:
    """Equal expressions are one object, so a shared subexpression is computed once."""

    operation: str
    arguments: tuple[Any, ...]  # values, except for "load", which has a name, a phase and a position
    _existing: ClassVar[WeakValueDictionary[object, "Expression"]] = WeakValueDictionary()

    def __new__(cls, operation: str, *arguments: Any) -> "Expression":
        expression = super().__new__(cls)
        expression.operation, expression.arguments = operation, arguments
        return cls._existing.setdefault((operation, arguments), expression)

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
        """The derivative with respect to each argument."""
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


def in_order(values: Iterable[Value], seen: set[Expression]) -> list[Expression]:
    """What `values` need that is not in `seen`, each after its own arguments. It is added to `seen`."""
    ordered = []
    pending = [(value, False) for value in reversed(list(values))]
    while pending:
        value, ready = pending.pop()
        if not isinstance(value, Expression):
            continue
        if ready:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            pending.append((value, True))
            pending.extend((argument, False) for argument in reversed(value.arguments))
    return ordered


def pull_back(outputs: Sequence[Value], weights: Sequence[Value]) -> dict[Value, Value]:
    """The derivative of Σ weight × output with respect to every load, the weights held constant."""
    totals: dict[Value, Value] = {}
    for output, weight in zip(outputs, weights, strict=True):
        totals[output] = totals.get(output, 0.0) + weight
    for expression in reversed(in_order(outputs, set())):
        if expression.operation != "load":
            total = totals.pop(expression, 0.0)
            for argument, derivative in zip(expression.arguments, expression.derivatives(), strict=True):
                if isinstance(argument, Expression):
                    totals[argument] = totals.get(argument, 0.0) + total * derivative
    return totals


def push_forward(outputs: Sequence[Value], tangents: Mapping[Value, Value]) -> list[Value]:
    """How fast the outputs change when the loads change at the rates in `tangents`."""
    rates = dict(tangents)
    for expression in in_order(outputs, set()):
        if expression.operation != "load":
            pairs = zip(expression.arguments, expression.derivatives(), strict=True)
            rates[expression] = sum((derivative * rates.get(argument, 0.0) for argument, derivative in pairs), 0.0)
    return [rates.get(output, 0.0) for output in outputs]


def substitute(output: Value, replacements: Mapping[Value, Value]) -> Value:
    """With some loads replaced, and simplified where they become 0 or 1."""
    new = dict(replacements)
    for expression in in_order([output], set()):
        if expression.operation != "load":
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
