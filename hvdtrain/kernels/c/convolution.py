"""The C source of a convolution kernel. support.h describes how threads share out the pairs."""

from collections.abc import Iterator

from hvdtrain.kernels.c.printer import Printer
from hvdtrain.kernels.expressions import Expression, in_order
from hvdtrain.kernels.formulas import flattened
from hvdtrain.kernels.kernel_types import ConvolutionKernel, Loop, Row
from hvdtrain.kernels.phases import Phase


class ConvolutionSource:
    """Prints one kernel, in which the pairs go through the paths a tile at a time.

    What is the same for all channels is first worked out for the whole tile, with the pairs in the vector lanes, and
    kept in the slots of `scalars`. Then a function for each path visits the pairs, with the channels in the lanes.
    """

    def __init__(self, kernel: ConvolutionKernel, l_max: int) -> None:
        self._kernel = kernel
        self._harmonics = (l_max + 1) ** 2  # in a row of the geometry
        self._used = (max(path.harmonic for path in kernel.paths) + 1) ** 2  # later layers have lower degrees
        self._same_for_all_channels = _same_for_all_channels(kernel)
        self._slots: dict[Expression, int] = {}

    def lines(self) -> Iterator[str]:
        kernel = self._kernel
        functions = [f"{kernel.name}_path{number}" for number in range(len(kernel.loops))]
        for function, loop in zip(functions, kernel.loops, strict=True):
            yield from self._path_function(function, loop)
        scalar_lines = list(self._fill_slots())  # only now is it known which slots the paths read
        strides = self._written_strides()
        spare_size = max(kernel.radial_width * 4, *strides.values())
        writes_geometry = kernel.phase is Phase.ADJOINT

        yield f"KERNEL({kernel.name}) {{ FOR_SHARES(rows) {{"
        for variable, stride in sorted(strides.items()):
            yield f"clear_rows({self._array(variable, kernel.phase)}, {stride}, begin, end);"
        yield f"real spare[{spare_size}] = {{0}}, scalars[{len(self._slots) + 1}][TILE] = {{0}};"
        yield "Visit tile[TILE]; int64_t next = 0;"
        yield "for (int count; (count = next_tile(tile, &next, others, index, arrays[0], begin, end));) {"
        yield from scalar_lines
        # The geometry is shared by all channels and paths. Its adjoint stays in vectors until the tile ends.
        clear_sums = " memset(sums, 0, count * sizeof *sums);" if writes_geometry else ""
        yield f"vector sums[TILE][{self._used}];{clear_sums}"
        for function in functions:
            yield f"{function}(tile, count, scalars, sums, spare, arrays, others, share);"
        if writes_geometry:
            adjoint = self._array("geometry", Phase.ADJOINT)
            yield f"for (int n = 0; n < count; n++) for (int j = 0; tile[n].owns_first && j < {self._used}; j++)"
            yield f"{adjoint}[tile[n].pair * {self._harmonics} + j] += lane_sum(&sums[n][j]);"
        yield "}}}"

    def _array(self, variable: str, phase: Phase) -> str:
        return f"arrays[{self._kernel.arrays.index((variable, phase))}]"

    def _written_strides(self) -> dict[str, int]:
        """Return the size of an atom's row in each variable that the kernel sums into."""
        strides = {}
        for loop in self._kernel.loops:
            for name in loop.results:
                place = loop.places[name]
                if place.row in (Row.FIRST, Row.SECOND):
                    strides[place.variable] = place.stride
        return strides

    def _slot(self, expression: Expression) -> str:
        """Return where an expression is kept for pair `n` of the tile, and reserve that slot if it is new."""
        return f"scalars[{self._slots.setdefault(expression, len(self._slots))}][n]"

    def _fill_slots(self) -> Iterator[str]:
        """Yield a loop that gathers the tile's geometry into slots, and one that computes the other slots from it."""
        wanted = list(self._slots)
        yield "for (int n = 0; n < count; n++) {"
        for expression in in_order(wanted):
            if not expression.is_load:
                continue
            name, phase, position = expression.arguments
            if name == "knot":
                yield f"{self._slot(expression)} = tile[n].knot;"
            else:
                geometry = self._array("geometry", phase)
                yield f"{self._slot(expression)} = {geometry}[tile[n].pair * {self._harmonics} + {position}];"
        yield "}"

        printer = Printer(lambda expression: self._slot(expression) if expression.is_load else None)
        stores = [f"{self._slot(value)} = {printer.name(value)};" for value in wanted if not value.is_load]
        # The whole tile, so that a pair's rounding does not depend on its place in it.
        yield from ["#pragma omp simd", "for (int n = 0; n < TILE; n++) {", *printer.lines, *stores, "}"]

    def _path_function(self, function: str, loop: Loop) -> Iterator[str]:
        """Yield the function that takes a tile of pairs through one path."""
        statements, pointers = self._path_statements(loop)
        yield (
            f"static __attribute__((noinline)) void {function}(const Visit *tile, int count, real (*scalars)[TILE], "
            f"vector (*sums)[{self._used}], real *spare, real *const *arrays, int64_t pairs, int share) {{"
        )
        for (name, phase), pointer in pointers.items():
            place = loop.places[name]
            yield f"real *{pointer}_start = {self._array(place.variable, phase)} + {place.offset};"
            if name == "table_gradient" and place.row is Row.KNOT:  # each thread sums into a separate table
                yield f"{pointer}_start += share * (KNOTS + 4) * {place.stride};"

        yield "for (int n = 0; n < count; n++) { Visit visit = tile[n];"
        for (name, phase), pointer in pointers.items():
            place = loop.places[name]
            address = f"{pointer}_start + visit.{place.row} * {place.stride}"
            is_written = name in loop.results and phase is self._kernel.phase
            if is_written and place.row is not Row.PAIR:
                owner = Row.SECOND if place.row is Row.SECOND else Row.FIRST
                address = f"visit.owns_{owner} ? {address} : spare"
            yield f"real *{pointer} = {address};"
            if place.row is Row.PAIR:  # a path strides through such a table, which the processor does not foresee
                for row in range(2):
                    yield f"for (int c = 0; c < {loop.channels}; c += 64 / REAL_BYTES)"
                    yield f"__builtin_prefetch({pointer} + TILE * {place.stride} + {row} * {place.spacing} + c, 0, 2);"
        yield f"for (int c = 0; c < {loop.channels}; c += LANES) {{"
        yield from statements
        yield "}}}"

    def _path_statements(self, loop: Loop) -> tuple[list[str], dict[tuple[str, Phase], str]]:
        """Return the statements for one pair and one vector of channels, and the pointers that they use."""
        pointers: dict[tuple[str, Phase], str] = {}

        def vector(name: str, phase: Phase, position: int) -> str:
            pointer = pointers.setdefault((name, phase), f"{name}_{phase}")
            return f"VECTOR_AT({pointer} + {position} * {loop.places[name].spacing} + c)"

        def from_memory(expression: Expression) -> str | None:
            if expression.operation == "negate":  # a sign is left to the multiplication
                return None
            if expression in self._same_for_all_channels:
                return self._slot(expression)
            return vector(*expression.arguments) if expression.is_load else None

        printer = Printer(from_memory)
        phase = self._kernel.phase
        for name, values in loop.results.items():
            for position, value in enumerate(values):
                if name == "geometry":
                    printer.add(f"sums[n][{position}]", value)
                elif loop.places[name].row is Row.PAIR:
                    text = printer.name(value)
                    printer.lines.append(f"if (visit.owns_first) {vector(name, phase, position)} = {text};")
                else:
                    printer.add(vector(name, phase, position), value)
        return printer.lines, pointers


def _same_for_all_channels(kernel: ConvolutionKernel) -> set[Expression]:
    """Return the kernel's expressions that depend on nothing but a pair's geometry and knot."""
    shared: set[Expression] = set()
    for loop in kernel.loops:
        for expression in in_order(flattened(loop.results)):
            if expression.is_load:
                is_shared = expression.arguments[0] in ("geometry", "knot")
            else:
                operands = [argument for argument in expression.arguments if isinstance(argument, Expression)]
                is_shared = shared.issuperset(operands)
            if is_shared:
                shared.add(expression)
    return shared
