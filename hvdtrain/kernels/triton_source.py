"""The Triton source of a network's kernels: GPU loops around the same formulas as the C kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from math import isqrt

from hvdtrain.kernels.expressions import Expression, Value
from hvdtrain.kernels.formulas import Phase, spline_factors
from hvdtrain.kernels.layout import Irrep, LayerLayout, Layout, Path
from hvdtrain.kernels.operations import (
    ConnectionKernel,
    ConvolutionKernel,
    Kernel,
    LinearKernel,
    MixKernel,
    Part,
    Row,
    RowKernel,
)
from hvdtrain.kernels.program import Program
from hvdtrain.kernels.triton_linear import connection_body, mix_body

ROW_BLOCK = 256
PAIR_BLOCK = 16
_THREADS = 128  # of a convolution's program, each with one channel of one edge
_GROUP_SIZE = 32
_LONGEST_INLINED = 150  # statements

_SPELLING = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "negate": "-{}",
    "inverse_root": "1 / tl.sqrt({})",
    "tanh": "2 / (1 + tl.exp(-2 * {})) - 1",
    "sigmoid": "1 / (1 + tl.exp(-{}))",
}


def module_source(layout: Layout, program: Program, real_bytes: int) -> str:
    lines = ["import triton", "import triton.language as tl", f"REAL = tl.constexpr(tl.float{8 * real_bytes})"]
    for kernel in program:
        if isinstance(kernel, ConvolutionKernel):
            lines += _convolution(kernel, layout)
        elif isinstance(kernel, RowKernel):
            lines += _row_by_row(kernel)
        elif isinstance(kernel, ConnectionKernel) or (isinstance(kernel, MixKernel) and real_bytes == 4):
            lines += _linear(kernel)
    return "\n".join([*lines, *(_spline_matrix(layout) if layout.knots else ())]) + "\n"


def lanes(channels: int) -> int:
    return 1 << (channels - 1).bit_length()


def _groups(layer: LayerLayout, source: Irrep) -> list[list[int]]:
    """The numbers of a source's paths, in groups. Larger ones would spill registers and take minutes to compile."""
    groups: list[list[int]] = []
    for number in (number for number, path in enumerate(layer.paths) if path.source == source):
        if not groups or sum(_size(layer.paths[n]) for n in (*groups[-1], number)) > _GROUP_SIZE:
            groups.append([])
        groups[-1].append(number)
    return groups


def _size(path: Path) -> int:
    """The entries of its coupling matrix, and the four rows of the table."""
    return path.source.components * path.target.components + 4


class _Printer:
    """Collects statements, and names each distinct right-hand side once."""

    def __init__(self, prefix: str = "v") -> None:
        self.lines: list[str] = []
        self._prefix, self._names = prefix, dict[str, str]()

    def name(self, text: str) -> str:
        if text not in self._names:
            self._names[text] = f"{self._prefix}{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]

    def reader(self, load: Callable[[str, Phase, int], str]) -> Callable[[Value], str]:
        names: dict[Value, str] = {}

        def of(value: Value) -> str:
            if not isinstance(value, Expression):  # a bare literal could be rounded to float32
                return self.name(f"tl.full((), {float(value)!r}, REAL)")
            if value.operation == "load":
                return load(*value.arguments)
            if value not in names:
                names[value] = self.name(_SPELLING[value.operation].format(*map(of, value.arguments)))
            return names[value]

        return of


def _function(
    name: str, counts: Sequence[str], pointers: Sequence[str], body: Sequence[str], apart: bool = False
) -> Iterator[str]:
    """Triton's time to lay out a function grows with the cube of its length, so long parts are compiled `apart`."""
    # Without do_not_specialize, it compiles anew whenever a count is or is not a multiple of 16.
    yield f"@triton.jit(do_not_specialize={list(counts)}, noinline={apart})"
    yield f"def {name}({', '.join([*counts, *pointers])}):"
    yield from (f"    {line}" for line in body)


def _pointers(kernel: Kernel) -> list[str]:
    return [f"{variable}_{phase}" for variable, phase in kernel.arrays]


def _address(printer: _Printer, part: Part, name: str, phase: Phase, position: int, row: str) -> str:
    """A row's start is named once in `printer`, and each address is one addition to it."""
    place = part.places[name]
    start = printer.name(f"{place.variable}_{phase} + {row} * {place.stride}{' + c' * (name != 'geometry')}")
    if isinstance(place.step, str):
        return f"{printer.name(f'{start} + {position} * {place.step}')} + {place.offset}"
    return f"{start} + {place.offset + position * place.step}"


def _row_by_row(kernel: RowKernel) -> Iterator[str]:
    """Each part is a function of its own, and all share one grid that covers the widest."""
    calls = []
    for number, part in enumerate(kernel.parts):
        printer = _Printer()
        printer.lines += [
            f"item = tl.program_id(0).to(tl.int64) * {ROW_BLOCK} + tl.arange(0, {ROW_BLOCK})",
            f"row, c = item // {part.channels}, item % {part.channels}",
            "live = row < rows",
        ]
        address = partial(_address, printer, part, row="row")
        read = printer.reader(lambda *place: printer.name(f"tl.load({address(*place)}, live, 1)"))  # noqa: B023
        for name, results in part.results.items():
            for position, result in enumerate(results):
                if name in part.adds and result == 0:
                    continue
                value, place = read(result), address(name, kernel.phase, position)
                earlier = f"tl.load({place}, live, 0) + " * (name in part.adds)
                printer.lines.append(f"tl.store({place}, {earlier}{value}, live)")
        apart = len(printer.lines) > _LONGEST_INLINED
        yield from _function(f"_{kernel.name}_{number}", ["rows"], _pointers(kernel), printer.lines, apart)
        calls += ["tl.debug_barrier()"] * bool(part.adds)  # parts that add to one array have the same channels
        calls.append(f"_{kernel.name}_{number}(rows, {', '.join(_pointers(kernel))})")
    yield from _function(kernel.name, ["rows"], _pointers(kernel), calls)


def _convolution(kernel: ConvolutionKernel, layout: Layout) -> Iterator[str]:
    """A program for each atom and source irrep, which takes that source's groups of paths one after another."""
    pointers, calls = ["index", "starts", "visits", *_pointers(kernel)], []
    for copy, source in enumerate(kernel.layer.sources):
        calls.append(f"if tl.program_id(1) == {copy}:")
        for turn, group in enumerate(_groups(kernel.layer, source)):
            # Running backward, all groups add to the same adjoints: the source's, and its copy of the geometry's.
            name, adds = f"_{kernel.name}_{source}_{turn}", turn > 0 and not kernel.phase.runs_forward
            body = _walk(kernel.phase, [kernel.parts[number] for number in group], copy, adds, layout)
            yield from _function(name, ["pairs"], pointers, body, apart=True)
            calls += ["    tl.debug_barrier()"] * adds + [f"    {name}(pairs.to(tl.int64), {', '.join(pointers)})"]
    yield from _function(kernel.name, ["pairs"], pointers, calls)


def _walk(phase: Phase, parts: Sequence[Part], copy: int, adds: bool, layout: Layout) -> list[str]:
    """The program's atom walks over its pairs, and is always the formula's first atom.

    So sums stay in registers, there are no atomic additions, and results are the same on every run. Where the atom
    is really the second of a pair, odd harmonics change sign, and the pair's own gradients are left to the first.
    """
    before, printer = _Printer("u"), _Printer()  # before the loop, and in it
    width, harmonics = lanes(parts[0].channels), (layout.l_max + 1) ** 2
    tile, rows = max(1, _THREADS // width), {Row.FIRST: "atom", Row.SECOND: "other", Row.PAIR: "pair", Row.KNOT: "knot"}
    sums: dict[str, str] = {}  # by the address where each is stored after the loop
    geometry_sums = defaultdict(list)
    for part in parts:

        def address(name: str, phase: Phase, position: int, part: Part = part) -> str:
            row = part.places[name].row
            return _address(before if row is Row.FIRST else printer, part, name, phase, position, rows[row])

        def load(name: str, phase: Phase, position: int, part: Part = part) -> str:
            if name == "knot":
                return printer.name("knot.to(REAL)")
            if name == "geometry":
                sign = " * sign" * (isqrt(position) % 2)
                return printer.name(f"tl.load({address(name, phase, position)}, near, 0){sign}")
            if part.places[name].row is Row.FIRST:
                return before.name(f"tl.load({address(name, phase, position)}, used, 0)")
            return printer.name(f"tl.load({address(name, phase, position)}, live, 0)")

        read = printer.reader(load)
        for name, results in part.results.items():
            for position, result in enumerate(results if part.places[name].row is not Row.SECOND else ()):
                if result == 0 and name == "geometry":
                    continue
                value, place = f"tl.where(live, {read(result)}, 0)", address(name, phase, position)
                if name == "geometry":
                    geometry_sums[f"{place} + {copy * harmonics} * pairs"].append(value)
                elif name == "table_gradient":
                    printer.lines.append(f"tl.store({place}, {value}, present & used & is_first)")
                else:
                    printer.lines.append(f"{sums.setdefault(place, f's{len(sums)}')} += {value}")
    for place, values in geometry_sums.items():
        total = f"tl.load({place}, near & is_first, 0) + tl.sum({' + '.join(values)}, 1, keep_dims=True)"
        printer.lines.append(f"tl.store({place}, {total}, near & is_first)")
    return [
        "atom = tl.program_id(0).to(tl.int64)",
        f"c = tl.arange(0, {width})[None, :]",
        f"used = c < {parts[0].channels}",
        "cursor, end = tl.load(starts + atom), tl.load(starts + atom + 1)",
        *before.lines,
        *(f"{variable} = tl.full(({tile}, {width}), 0, REAL)" for variable in sums.values()),
        "while cursor < end:",
        f"    slot = cursor + tl.arange(0, {tile})[:, None]",
        "    present = slot < end",
        "    visit = tl.load(visits + slot, present, 0)",  # a position in the flattened pair index
        "    is_first = visit < pairs",
        "    pair = tl.where(is_first, visit, visit - pairs)",
        "    other = tl.load(index + tl.where(is_first, visit + pairs, pair), present, 0)",
        "    sign = tl.where(is_first, 1, -1).to(REAL)",
        f"    length = tl.load(geometry_value + pair * {harmonics}, present, 1)",
        "    near = present & ~(length >= 1)",  # a NaN is kept
        "    live = near & used",
        f"    knot = tl.where(length < 1, length * {layout.knots or 0}, 0).to(tl.int32)",
        *(f"    {line}" for line in printer.lines),
        f"    cursor += {tile}",
        *(
            f"tl.store({place}, {f'tl.load({place}, used, 0) + ' * adds}tl.sum({variable}, 0, keep_dims=True), used)"
            for place, variable in sums.items()
        ),
    ]


def _spline_matrix(layout: Layout) -> Iterator[str]:
    """The matrix that takes a spline's table to all pairs' weights and slopes.

    Its transpose gives the table's gradient in one product, where a scatter into so few rows would need atomics.
    """
    assert layout.knots is not None
    printer, columns = _Printer(), layout.knots + 4
    printer.lines += [
        f"pair = tl.program_id(0).to(tl.int64) * {PAIR_BLOCK} + tl.arange(0, {PAIR_BLOCK})[:, None]",
        f"column = tl.arange(0, {lanes(columns)})[None, :]",
        f"length = tl.load(geometry + pair * {(layout.l_max + 1) ** 2}, pair < pairs, 1)",
        f"knot = tl.where(length < 1, length * {layout.knots}, 0).to(tl.int32)",
    ]
    read = printer.reader(lambda name, *_: printer.name("knot.to(REAL)") if name == "knot" else "length")
    for half, factors in enumerate(spline_factors(layout.knots)):
        entry = " + ".join(f"tl.where(column == knot + {j}, {read(factor)}, 0)" for j, factor in enumerate(factors))
        place = f"matrix + (pair + {half} * pairs) * {columns} + column"
        printer.lines.append(
            f"tl.store({place}, tl.where(length < 1, {entry}, 0), (pair < pairs) & (column < {columns}))"
        )
    return _function("spline_matrix", ["pairs"], ["geometry", "matrix"], printer.lines)


def _linear(kernel: LinearKernel) -> Iterator[str]:
    """A connection's programs do all its products in turn, and a mix has programs for each."""
    is_mix, factors, calls = isinstance(kernel, MixKernel), ["inputs", "tables", "outputs"], []
    shared = [] if is_mix else ["species"]
    pointers = [[f"{factor}{number}" for factor in factors] for number in range(len(kernel.products))]
    for number, product in enumerate(kernel.products):
        name = f"_{kernel.name}_{number}"
        yield from _function(name, ["atoms"], shared + factors, (mix_body if is_mix else connection_body)(product))
        call = f"{name}({', '.join(['atoms', *shared, *pointers[number]])})"
        calls += [f"if tl.program_id(2) == {number}:", f"    {call}"] if is_mix else [call]
    yield from _function(kernel.name, ["atoms"], [*shared, *chain(*pointers)], calls)
