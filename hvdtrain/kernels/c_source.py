"""The C source of a network's kernels: loops around the formulas."""

import math
from collections.abc import Callable, Iterator
from importlib.resources import files
from itertools import chain

from hvdtrain.kernels.expressions import Expression, Value, in_order
from hvdtrain.kernels.formulas import Phase
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.operations import (
    ConnectionKernel,
    ConvolutionKernel,
    Factor,
    Kernel,
    MixKernel,
    Part,
    Place,
    Row,
    RowKernel,
)
from hvdtrain.kernels.program import Program

_SPELLING = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "negate": "-{}",
    "inverse_root": "1 / MATH(sqrt)({})",
    "tanh": "MATH(tanh)({})",
    "sigmoid": "1 / (1 + exponential(-{}))",
}


def library_source(layout: Layout, program: Program, real_bytes: int) -> str:
    widths = [width for layer in program.layers.values() for _, width in layer.variables.values()]
    lines = [
        f"#define REAL_BYTES {real_bytes}",
        f"#define CHANNELS {math.gcd(*widths)}",
        f"#define L_MAX {layout.l_max}",
        f"#define KNOTS {layout.knots or 0}",
        *(files(__package__).joinpath(name).read_text() for name in ("support.h", "product.h", "connection.h")),
    ]
    for kernel in program:
        match kernel:
            case ConvolutionKernel():
                lines += _Convolution(kernel, layout).source()
            case RowKernel():
                lines += _row_by_row(kernel)
            case MixKernel():
                lines += _mix(kernel)
            case ConnectionKernel():
                lines += _connection(kernel)
    return "\n".join(lines) + "\n"


class _Printer:
    """Names each expression once. `known` gives the text of those that are read from memory."""

    def __init__(self, known: Callable[[Expression], str | None]) -> None:
        self.lines: list[str] = []
        self._known, self._names = known, dict[Expression, str]()

    def __call__(self, value: Value) -> str:
        if not isinstance(value, Expression):
            return f"(real){float(value)!r}"
        if value not in self._names:
            text = self._known(value) or _SPELLING[value.operation].format(*map(self, value.arguments))
            self._names[value] = f"v{len(self._names)}"
            self.lines.append(f"__auto_type {self._names[value]} = {text};")
        return self._names[value]

    def add(self, target: str, value: Value) -> None:
        """Term by term, so that each product fuses with an addition."""
        if terms := [self(term) for term in _terms(value) if term != 0]:
            self.lines.append(f"{target} = {' + '.join([target, *terms])};")


def _terms(value: Value) -> list[Value]:
    is_sum = isinstance(value, Expression) and value.operation == "add"
    return list(chain(*map(_terms, value.arguments))) if is_sum else [value]  # type: ignore[union-attr]


def _array(kernel: Kernel, place: Place, phase: Phase) -> str:
    return f"arrays[{kernel.arrays.index((place.variable, phase))}]"


def _row_by_row(kernel: RowKernel) -> Iterator[str]:
    """The compiler vectorises the loop over channels or, with only one, over rows. A block of rows goes through all
    parts while it is in the cache."""
    # A vector loop's remainder rounds differently, so threads take whole blocks and leave the same rows to it.
    block = 64 if any(part.channels == 1 for part in kernel.parts) else 4
    for number, part in enumerate(kernel.parts):

        def element(name: str, phase: Phase, position: int, part: Part = part) -> str:
            place = part.places[name]
            return f"{place.variable}_{phase}[row * {place.stride} + {place.offset} + {position} * {place.step} + c]"

        printer = _Printer(lambda value: element(*value.arguments) if value.operation == "load" else None)
        for name, results in part.results.items():
            for position, result in enumerate(results):
                if name in part.adds:
                    printer.add(element(name, kernel.phase, position), result)
                else:
                    value = printer(result)
                    printer.lines.append(f"{element(name, kernel.phase, position)} = {value};")
        yield f"static __attribute__((noinline)) void {kernel.name}_{number}"
        yield "(real **arrays, int64_t first, int64_t last) {"
        yield from (f"real *{name}_{phase} = arrays[{n}];" for n, (name, phase) in enumerate(kernel.arrays))
        rows = "for (int64_t row = first; row < last; row++)"
        if part.channels == 1:
            yield from ("#pragma omp simd", rows, "{ const int c = 0;")
        else:
            yield from (rows, "#pragma omp simd", f"for (int c = 0; c < {part.channels}; c++) {{")
        yield from (*printer.lines, "}}")
    yield f"KERNEL({kernel.name}) {{ FOR_SHARES((rows + {block - 1}) / {block})"
    yield f"for (int64_t first = begin * {block}; first < end * {block}; first += {block}) {{"
    yield from (f"{kernel.name}_{n}(arrays, first, SMALLER(first + {block}, rows));" for n in range(len(kernel.parts)))
    yield "}}"


class _Convolution:
    """Pairs go through the paths a tile at a time. What is the same for all channels is first worked out for the
    whole tile, with the pairs in the vector lanes."""

    def __init__(self, kernel: ConvolutionKernel, layout: Layout) -> None:
        self._kernel, self._harmonics = kernel, (layout.l_max + 1) ** 2
        self._slots: dict[Expression, int] = {}
        self._scalars: set[Expression] = set()
        for step in in_order((v for part in kernel.parts for array in part.results.values() for v in array), set()):
            inputs = [argument for argument in step.arguments if isinstance(argument, Expression)]
            if step.arguments[0] in ("geometry", "knot") if step.operation == "load" else self._scalars >= set(inputs):
                self._scalars.add(step)

    def source(self) -> Iterator[str]:
        kernel, places = self._kernel, self._kernel.parts[0].places
        for number, part in enumerate(kernel.parts):
            yield from self._path(f"{kernel.name}_path{number}", part)
        scalars = list(self._tile_scalars())
        written = {
            p.places[name][::2] for p in kernel.parts for name in p.results if name.endswith(("first", "second"))
        }
        spare = max(kernel.layer.radial_width * 4, *(stride for _, stride, _ in written))
        with_geometry = kernel.phase is Phase.ADJOINT

        yield f"KERNEL({kernel.name}) {{ FOR_SHARES(rows) {{"
        for variable, stride in sorted({(variable, stride) for variable, stride, _ in written}):
            yield f"clear_rows(arrays[{kernel.arrays.index((variable, kernel.phase))}], {stride}, begin, end);"
        yield f"real spare[{spare}] = {{0}}, scalars[{len(self._slots) + 1}][TILE] = {{0}};"
        yield "Visit tile[TILE]; int64_t next = 0;"
        yield "for (int count; (count = next_tile(tile, &next, others, index, arrays[0], begin, end));) {"
        yield from scalars
        # The geometry is shared by all channels and paths. Its adjoint stays in vectors until the tile ends.
        yield f"vector sums[TILE][{self._harmonics}];{' memset(sums, 0, count * sizeof *sums);' * with_geometry}"
        for number in range(len(kernel.parts)):
            yield f"{kernel.name}_path{number}(tile, count, scalars, sums, spare, arrays, others, share);"
        if with_geometry:
            yield f"for (int n = 0; n < count; n++) for (int j = 0; tile[n].owns_first && j < {self._harmonics}; j++)"
            adjoint = _array(kernel, places["geometry"], kernel.phase)
            yield f"{adjoint}[tile[n].pair * {self._harmonics} + j] += lane_sum(&sums[n][j]);"
        yield "}}}"

    def _slot(self, value: Expression) -> str:
        return f"scalars[{self._slots.setdefault(value, len(self._slots))}][n]"

    def _tile_scalars(self) -> Iterator[str]:
        wanted = list(self._slots)
        yield "for (int n = 0; n < count; n++) {"
        for step in in_order(wanted, set()):
            if step.operation == "load" and step.arguments[0] == "knot":
                yield f"{self._slot(step)} = tile[n].knot;"
            elif step.operation == "load":
                array = _array(self._kernel, self._kernel.parts[0].places["geometry"], step.arguments[1])
                yield f"{self._slot(step)} = {array}[tile[n].pair * {self._harmonics} + {step.arguments[2]}];"
        printer = _Printer(lambda value: self._slot(value) if value.operation == "load" else None)
        stores = [f"{self._slot(value)} = {printer(value)};" for value in wanted if value.operation != "load"]
        # The whole tile, so that a pair's rounding does not depend on its place in it.
        yield from ("}", "#pragma omp simd", "for (int n = 0; n < TILE; n++) {", *printer.lines, *stores, "}")

    def _path(self, name: str, part: Part) -> Iterator[str]:
        kernel, pointers = self._kernel, dict[tuple[str, Phase], str]()

        def vector(array: str, phase: Phase, position: int) -> str:
            pointer = pointers.setdefault((array, phase), f"{array}_{phase}")
            return f"VECTOR_AT({pointer} + {position} * {part.places[array].step} + c)"

        def known(value: Expression) -> str | None:
            if value in self._scalars:  # a sign is left to the multiplication
                return None if value.operation == "negate" else self._slot(value)
            return vector(*value.arguments) if value.operation == "load" else None

        printer = _Printer(known)
        for array, results in part.results.items():
            for position, result in enumerate(results):
                if array == "geometry":
                    printer.add(f"sums[n][{position}]", result)
                elif part.places[array].row is Row.PAIR:
                    value = printer(result)
                    printer.lines.append(f"if (visit.owns_first) {vector(array, kernel.phase, position)} = {value};")
                else:
                    printer.add(vector(array, kernel.phase, position), result)
        yield (
            f"static __attribute__((noinline)) void {name}(const Visit *tile, int count, real (*scalars)[TILE], "
            f"vector (*sums)[{self._harmonics}], real *spare, real *const *arrays, int64_t pairs, int share) {{"
        )
        for (array, phase), pointer in pointers.items():
            place = part.places[array]
            yield f"real *{pointer}_start = {_array(kernel, place, phase)} + {place.offset};"
            if array == "table_gradient" and place.row is Row.KNOT:  # each thread has a table of its own
                yield f"{pointer}_start += share * (KNOTS + 4) * {place.stride};"
        yield "for (int n = 0; n < count; n++) { Visit visit = tile[n];"
        for (array, phase), pointer in pointers.items():
            place = part.places[array]
            address = f"{pointer}_start + visit.{place.row} * {place.stride}"
            if array in part.results and phase is kernel.phase and place.row is not Row.PAIR:
                address = f"visit.owns_{Row.SECOND if place.row is Row.SECOND else Row.FIRST} ? {address} : spare"
            yield f"real *{pointer} = {address};"
            if place.row is Row.PAIR:  # a path strides through such a table, which the processor does not foresee
                for row in range(2):
                    yield f"for (int c = 0; c < {part.channels}; c += 64 / REAL_BYTES)"
                    yield f"__builtin_prefetch({pointer} + TILE * {place.stride} + {row} * {place.step} + c, 0, 2);"
        yield from (f"for (int c = 0; c < {part.channels}; c += LANES) {{", *printer.lines, "}}}")


def _mix(kernel: MixKernel) -> Iterator[str]:
    yield f"KERNEL({kernel.name}) {{"
    for n, ((*_, components, height, width), wanted, adds) in enumerate(kernel.products):
        inputs, table, outputs = (f"arrays[{3 * n + factor}]" for factor in range(3))
        function, fields = {
            Factor.OUTPUTS: ("multiply", (f"rows * {components}", height, width, height, 1, inputs, table, outputs)),
            Factor.INPUTS: ("by_transpose", (f"rows * {components}", width, height, width, 1, outputs, table, inputs)),
            Factor.TABLES: ("multiply", (height, f"rows * {2 * components}", width, 1, height, inputs, outputs, table)),
        }[wanted]
        yield f"{function}((Product){{{', '.join(map(str, fields))}, {height**-0.5!r}, {int(adds)}}}, threads);"
    yield "}"


def _connection(kernel: ConnectionKernel) -> Iterator[str]:
    shared_out = "others" if kernel.products[0].wanted is Factor.TABLES else "rows"
    yield f"KERNEL({kernel.name}) {{ FOR_SHARES({shared_out}) {{"
    for n, ((*_, components, height, width), wanted, adds) in enumerate(kernel.products):
        sizes = {Factor.INPUTS: components * height, Factor.TABLES: height * width, Factor.OUTPUTS: components * width}
        arrays = {factor: f"arrays[{3 * n + place}]" for place, factor in enumerate(sizes)}
        if not adds:
            yield f"clear_rows({arrays[wanted]}, {sizes[wanted]}, begin, end);"
        fields = f"{', '.join(arrays.values())}, {components}, {height}, {width}, rows, others, index"
        yield f"add_to_{wanted}((Connection){{{fields}}}, begin, end);"
    yield "}}"
