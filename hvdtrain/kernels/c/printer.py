"""Printing expressions as C statements."""

from collections.abc import Callable

from hvdtrain.kernels.expressions import Expression, Value

_SPELLING = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "negate": "-{}",
    "inverse_root": "1 / MATH(sqrt)({})",
    "tanh": "MATH(tanh)({})",
    "sigmoid": "1 / (1 + exponential(-{}))",
}


class Printer:
    """Collects C statements, in which each expression is computed once.

    `from_memory` returns the text that reads an expression, or None for one that has to be computed.
    """

    def __init__(self, from_memory: Callable[[Expression], str | None]) -> None:
        self.lines: list[str] = []
        self._from_memory = from_memory
        self._names: dict[Expression, str] = {}

    def name(self, value: Value) -> str:
        """Return the text that stands for a value, after adding the statements that it needs."""
        if not isinstance(value, Expression):
            return f"(real){float(value)!r}"
        if value not in self._names:
            text = self._from_memory(value)
            if text is None:
                text = _SPELLING[value.operation].format(*map(self.name, value.arguments))
            self._names[value] = f"v{len(self._names)}"
            self.lines.append(f"__auto_type {self._names[value]} = {text};")
        return self._names[value]

    def assign(self, target: str, value: Value) -> None:
        name = self.name(value)
        self.lines.append(f"{target} = {name};")

    def add(self, target: str, value: Value) -> None:
        """Add a value to `target` term by term, so that each multiplication fuses with an addition."""
        terms = [self.name(term) for term in _summands(value) if term != 0]
        if terms:
            self.lines.append(f"{target} = {' + '.join([target, *terms])};")


def _summands(value: Value) -> list[Value]:
    if isinstance(value, Expression) and value.operation == "add":
        left, right = value.arguments
        return _summands(left) + _summands(right)
    return [value]
