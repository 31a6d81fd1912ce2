"""The Triton source of a convolution kernel, and of the matrix that gives a spline's gradient."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from math import isqrt

from hvdtrain.kernels.irreps import Irrep, Path
from hvdtrain.kernels.kernel_types import ConvolutionKernel, Loop, Row
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.spline import spline_factors
from hvdtrain.kernels.triton.printer import Printer, function_lines, indented, lanes, pointer_names

PAIRS_PER_INSTANCE = 16  # of the spline's matrix
_THREADS = 128  # of a convolution's instance, each with one channel of one pair
_GROUP_SIZE = 32  # larger groups of paths would spill registers and take minutes to compile
_ROW_NAMES = {Row.FIRST: "atom", Row.SECOND: "other", Row.PAIR: "pair", Row.KNOT: "knot"}


def convolution_lines(kernel: ConvolutionKernel, layout: Layout) -> Iterator[str]:
    """Yield a kernel with an instance for each atom and source irrep, which takes that source's paths in groups."""
    pointers = ["index", "starts", "visits", *pointer_names(kernel)]
    calls = []
    for source_number, source in enumerate(kernel.sources):
        calls.append(f"if tl.program_id(1) == {source_number}:")
        for group_number, loops in enumerate(_groups(kernel, source)):
            function = f"_{kernel.name}_{source}_{group_number}"
            # Running backward, all groups add to the same adjoints: the source's, and its copy of the geometry's.
            adds = group_number > 0 and not kernel.phase.runs_forward
            body = _Walk(kernel.phase, loops, layout, geometry_copy=source_number).lines(adds)
            yield from function_lines(function, "pairs", pointers, body, noinline=True)
            if adds:
                calls.append("    tl.debug_barrier()")
            calls.append(f"    {function}(pairs.to(tl.int64), {', '.join(pointers)})")
    yield from function_lines(kernel.name, "pairs", pointers, calls)


def _groups(kernel: ConvolutionKernel, source: Irrep) -> list[list[Loop]]:
    """Return the loops of one source's paths, in groups of at most `_GROUP_SIZE`."""
    groups: list[list[Loop]] = []
    group_size = 0
    for path, loop in zip(kernel.paths, kernel.loops, strict=True):
        if path.source != source:
            continue
        if not groups or group_size + _size(path) > _GROUP_SIZE:
            groups.append([])
            group_size = 0
        groups[-1].append(loop)
        group_size += _size(path)
    return groups


def _size(path: Path) -> int:
    """Return how many values a path keeps in registers: its coupling matrix, and four rows of the table."""
    return path.source.components * path.target.components + 4


class _Walk:
    """Prints the function in which an atom walks over its pairs, for one group of paths.

    The atom is always the formula's first. So sums stay in registers, there are no atomic additions, and results are
    the same on every run. Where the atom is really the second of a pair, odd harmonics change sign, and the gradients
    of the pair itself are left to the first.
    """

    def __init__(self, phase: Phase, loops: Sequence[Loop], layout: Layout, geometry_copy: int) -> None:
        self._channels = loops[0].channels
        self._knots = layout.knots or 0
        self._harmonics = (layout.l_max + 1) ** 2
        self._before_walk = Printer("u")
        self._in_walk = Printer()
        self._atom_sums: dict[str, str] = {}  # the name of each, by the address where it is stored after the walk
        self._geometry_terms: dict[int, list[str]] = defaultdict(list)  # by position
        for loop in loops:
            self._add_path(loop, phase)
        if self._geometry_terms:
            self._in_walk.lines += self._add_to_geometry(f"geometry_{phase}", geometry_copy)

    def _add_to_geometry(self, array: str, copy: int) -> list[str]:
        """Return the statements that add to a pair's adjoints. They are stored together, since each store is slow."""
        sums = []
        for position, terms in self._geometry_terms.items():
            sums.append(f"tl.where(position == {position}, tl.sum({' + '.join(terms)}, 1, keep_dims=True), 0)")
        return [
            f"position = tl.arange(0, {lanes(self._harmonics)})[None, :]",
            f"adjoints = {array} + (pair + {copy} * pairs) * {self._harmonics} + position",
            f"kept = near & is_first & (position < {self._harmonics})",
            f"tl.store(adjoints, tl.load(adjoints, kept, 0) + {' + '.join(sums)}, kept)",
        ]

    def lines(self, adds: bool) -> Iterator[str]:
        """Yield the function's body. With `adds`, the atom's sums are added to what an earlier group stored."""
        width = lanes(self._channels)
        tile = max(1, _THREADS // width)  # pairs at a time
        yield "atom = tl.program_id(0).to(tl.int64)"
        yield f"c = tl.arange(0, {width})[None, :]"
        yield f"used = c < {self._channels}"
        yield "cursor, end = tl.load(starts + atom), tl.load(starts + atom + 1)"
        yield from self._before_walk.lines
        for name in self._atom_sums.values():
            yield f"{name} = tl.full(({tile}, {width}), 0, REAL)"
        yield "while cursor < end:"
        yield from indented([*self._find_pairs(tile), *self._in_walk.lines, f"cursor += {tile}"])
        for address, name in self._atom_sums.items():
            earlier = f"tl.load({address}, used, 0) + " if adds else ""
            yield f"tl.store({address}, {earlier}tl.sum({name}, 0, keep_dims=True), used)"

    def _find_pairs(self, tile: int) -> list[str]:
        """Return the statements that look up the atom's next `tile` pairs."""
        return [
            f"slot = cursor + tl.arange(0, {tile})[:, None]",
            "present = slot < end",
            "visit = tl.load(visits + slot, present, 0)",  # a position in the flattened pair index
            "is_first = visit < pairs",
            "pair = tl.where(is_first, visit, visit - pairs)",
            "other = tl.load(index + tl.where(is_first, visit + pairs, pair), present, 0)",
            "sign = tl.where(is_first, 1, -1).to(REAL)",
            f"length = tl.load(geometry_value + pair * {self._harmonics}, present, 1)",
            "near = present & ~(length >= 1)",  # a NaN is kept
            "live = near & used",
            f"knot = tl.where(length < 1, length * {self._knots}, 0).to(tl.int32)",
        ]

    def _add_path(self, loop: Loop, phase: Phase) -> None:
        name_value = self._in_walk.value_namer(partial(self._load, loop))
        for name, values in loop.results.items():
            if loop.places[name].row is Row.SECOND:  # the other atom's walk works these out
                continue
            for position, value in enumerate(values):
                if name == "geometry" and value == 0:
                    continue
                text = f"tl.where(live, {name_value(value)}, 0)"
                if name == "geometry":
                    self._geometry_terms[position].append(text)
                    continue
                address = self._address(loop, name, phase, position)
                if name == "table_gradient":
                    self._in_walk.lines.append(f"tl.store({address}, {text}, present & used & is_first)")
                else:
                    total = self._atom_sums.setdefault(address, f"s{len(self._atom_sums)}")
                    self._in_walk.lines.append(f"{total} += {text}")

    def _address(self, loop: Loop, name: str, phase: Phase, position: int) -> str:
        row = loop.places[name].row
        printer = self._before_walk if row is Row.FIRST else self._in_walk
        return printer.address(loop, name, phase, position, _ROW_NAMES[row])

    def _load(self, loop: Loop, name: str, phase: Phase, position: int) -> str:
        if name == "knot":
            return self._in_walk.name("knot.to(REAL)")
        address = self._address(loop, name, phase, position)
        if name == "geometry":
            degree = isqrt(position)
            sign = " * sign" if degree % 2 else ""
            return self._in_walk.name(f"tl.load({address}, near, 0){sign}")
        if loop.places[name].row is Row.FIRST:
            return self._before_walk.name(f"tl.load({address}, used, 0)")
        return self._in_walk.name(f"tl.load({address}, live, 0)")


def spline_matrix_lines(knots: int, l_max: int) -> Iterator[str]:
    """Yield the kernel for the matrix that takes a spline's table to all pairs' weights and then their slopes.

    Its transpose gives the table's gradient in one product, where a scatter into so few rows would need atomics.
    """
    columns = knots + 4
    printer = Printer()
    printer.lines += [
        f"pair = tl.program_id(0).to(tl.int64) * {PAIRS_PER_INSTANCE} + tl.arange(0, {PAIRS_PER_INSTANCE})[:, None]",
        f"column = tl.arange(0, {lanes(columns)})[None, :]",
        f"length = tl.load(geometry + pair * {(l_max + 1) ** 2}, pair < pairs, 1)",
        f"knot = tl.where(length < 1, length * {knots}, 0).to(tl.int32)",
    ]

    def load(name: str, phase: Phase, position: int) -> str:
        return printer.name("knot.to(REAL)") if name == "knot" else "length"

    name_value = printer.value_namer(load)
    for half, factors in enumerate(spline_factors(knots)):
        terms = [f"tl.where(column == knot + {row}, {name_value(factor)}, 0)" for row, factor in enumerate(factors)]
        entry = f"tl.where(length < 1, {' + '.join(terms)}, 0)"
        address = f"matrix + (pair + {half} * pairs) * {columns} + column"
        printer.lines.append(f"tl.store({address}, {entry}, (pair < pairs) & (column < {columns}))")
    return function_lines("spline_matrix", "pairs", ["geometry", "matrix"], printer.lines)
