"""Printing expressions and functions as Triton source."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from hvdtrain.kernels.expressions import Expression, Value
from hvdtrain.kernels.kernel_types import Kernel, Loop
from hvdtrain.kernels.phases import Phase

_SPELLING = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "negate": "-{}",
    "inverse_root": "1 / tl.sqrt({})",
    "tanh": "2 / (1 + tl.exp(-2 * {})) - 1",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
}


class Printer:
    """Collects Triton statements, and names each distinct right-hand side once."""

    def __init__(self, prefix: str = "v") -> None:
        self.lines: list[str] = []
        self._prefix = prefix
        self._names: dict[str, str] = {}

    def name(self, text: str) -> str:
        """Return the name of a right-hand side, after adding its statement if it is new."""
        if text not in self._names:
            self._names[text] = f"{self._prefix}{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]

    def value_namer(self, load: Callable[[str, Phase, int], str]) -> Callable[[Value], str]:
        """Return a function that names a formula's values, given the one that names its loads."""
        names: dict[Value, str] = {}

        def name_value(value: Value) -> str:
            if not isinstance(value, Expression):  # a bare literal could be rounded to float32
                return self.name(f"tl.full((), {float(value)!r}, REAL)")
            if value.is_load:
                return load(*value.arguments)
            if value not in names:
                names[value] = self.name(_SPELLING[value.operation].format(*map(name_value, value.arguments)))
            return names[value]

        return name_value

    def address(self, loop: Loop, name: str, phase: Phase, position: int, row: str) -> str:
        """Return the address of one position of a formula's argument or result. Its row's start is named once."""
        place = loop.places[name]
        channel = "" if name == "geometry" else " + c"
        start = self.name(f"{place.variable}_{phase} + {row} * {place.stride}{channel}")
        if isinstance(place.spacing, str):
            start = self.name(f"{start} + {position} * {place.spacing}")
            return f"{start} + {place.offset}"
        return f"{start} + {place.offset + position * place.spacing}"


def function_lines(
    name: str, count: str, pointers: Sequence[str], body: Iterable[str], noinline: bool = False
) -> Iterator[str]:
    """Yield a function whose parameters are one count and some pointers.

    Triton's time to lay out a function grows with the cube of its length, so long ones should have `noinline`.
    """
    # Without do_not_specialize, it compiles anew whenever the count is or is not a multiple of 16.
    yield f"@triton.jit(do_not_specialize={[count]}, noinline={noinline})"
    yield f"def {name}({', '.join([count, *pointers])}):"
    yield from indented(body)


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def pointer_names(kernel: Kernel) -> list[str]:
    return [f"{variable}_{phase}" for variable, phase in kernel.arrays]


def lanes(count: int) -> int:
    """Return the next power of two from `count` on, as Triton's ranges have no other lengths."""
    return 1 << (count - 1).bit_length()
