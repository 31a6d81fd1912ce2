"""The C source of a program: three fixed headers, and then a function for each kernel.

Every such function has the parameters of the macro KERNEL in support.h.
"""

import math
from collections.abc import Iterable, Iterator
from importlib.resources import files

from hvdtrain.kernels.c.convolution import ConvolutionSource
from hvdtrain.kernels.c.printer import Printer
from hvdtrain.kernels.kernel_types import (
    ConnectionKernel,
    ConvolutionKernel,
    Factor,
    Kernel,
    Loop,
    MixKernel,
    RowKernel,
)
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.program import Program

_HEADERS = ("support.h", "product.h", "connection.h")


def library_source(layout: Layout, program: Program, real_bytes: int) -> str:
    """Return the source of the library that holds all of a program's kernels."""
    widths = []
    for layer in program.layers.values():
        widths += [shape.width for shape in layer.variables.values()]
    lines = [
        f"#define REAL_BYTES {real_bytes}",
        f"#define CHANNELS {math.gcd(*widths)}",
        f"#define L_MAX {layout.l_max}",
        f"#define KNOTS {layout.knots or 0}",
    ]
    lines += [files(__package__).joinpath(header).read_text() for header in _HEADERS]
    for kernel in program.kernels():
        lines += kernel_lines(kernel, layout)
    return "\n".join(lines) + "\n"


def kernel_lines(kernel: Kernel, layout: Layout) -> Iterable[str]:
    """Return the source of one kernel. A torch kernel has none."""
    match kernel:
        case ConvolutionKernel():
            return ConvolutionSource(kernel, layout.l_max).lines()
        case RowKernel():
            return _row_kernel(kernel)
        case MixKernel():
            return _mix_kernel(kernel)
        case ConnectionKernel():
            return _connection_kernel(kernel)
    return []


def _row_kernel(kernel: RowKernel) -> Iterator[str]:
    """Yield a function for each loop, and one that sends a tile of rows through all of them while it is cached."""
    # A vector loop's remainder rounds differently, so threads take whole tiles and leave the same rows to it.
    tile = 64 if any(loop.channels == 1 for loop in kernel.loops) else 4
    functions = [f"{kernel.name}_{number}" for number in range(len(kernel.loops))]
    for function, loop in zip(functions, kernel.loops, strict=True):
        yield from _row_loop(function, kernel, loop)
    yield f"KERNEL({kernel.name}) {{ FOR_SHARES((rows + {tile - 1}) / {tile})"
    yield f"for (int64_t first = begin * {tile}; first < end * {tile}; first += {tile}) {{"
    for function in functions:
        yield f"{function}(arrays, first, SMALLER(first + {tile}, rows));"
    yield "}}"


def _row_loop(function: str, kernel: RowKernel, loop: Loop) -> Iterator[str]:
    """Yield the function of one loop. The compiler vectorises it over the channels or, with only one, over the rows."""

    def element(name: str, phase: Phase, position: int) -> str:
        place = loop.places[name]
        return f"{place.variable}_{phase}[row * {place.stride} + {place.offset} + {position} * {place.spacing} + c]"

    printer = Printer(lambda expression: element(*expression.arguments) if expression.is_load else None)
    for name, values in loop.results.items():
        for position, value in enumerate(values):
            if name in loop.adds:
                printer.add(element(name, kernel.phase, position), value)
            else:
                printer.assign(element(name, kernel.phase, position), value)

    yield f"static __attribute__((noinline)) void {function}"
    yield "(real **arrays, int64_t first, int64_t last) {"
    for number, (variable, phase) in enumerate(kernel.arrays):
        yield f"real *{variable}_{phase} = arrays[{number}];"
    over_rows = "for (int64_t row = first; row < last; row++)"
    if loop.channels == 1:
        yield from ["#pragma omp simd", over_rows, "{ const int c = 0;"]
    else:
        yield from [over_rows, "#pragma omp simd", f"for (int c = 0; c < {loop.channels}; c++) {{"]
    yield from printer.lines
    yield "}}"


def _factors(product_number: int) -> dict[Factor, str]:
    """Return the three arrays of one of a linear kernel's products."""
    return {factor: f"arrays[{3 * product_number + number}]" for number, factor in enumerate(Factor)}


def _mix_kernel(kernel: MixKernel) -> Iterator[str]:
    """Yield a call into product.h for each product. `fields` are the first of that header's struct Product."""
    yield f"KERNEL({kernel.name}) {{"
    for number, (linear, wanted, adds) in enumerate(kernel.products):
        inputs, table, outputs = _factors(number).values()
        height, width = linear.height, linear.width
        rows = f"rows * {linear.components}"
        function = "multiply"
        if wanted is Factor.OUTPUTS:
            fields = f"{rows}, {height}, {width}, {height}, 1, {inputs}, {table}, {outputs}"
        elif wanted is Factor.INPUTS:
            function = "by_transpose"
            fields = f"{rows}, {width}, {height}, {width}, 1, {outputs}, {table}, {inputs}"
        else:
            stacked_rows = f"rows * {2 * linear.components}"
            fields = f"{height}, {stacked_rows}, {width}, 1, {height}, {inputs}, {outputs}, {table}"
        yield f"{function}((Product){{{fields}, {height**-0.5!r}, {int(adds)}}}, threads);"
    yield "}"


def _connection_kernel(kernel: ConnectionKernel) -> Iterator[str]:
    """Yield a call into connection.h for each product. Threads share out the atoms or, for the tables, the species."""
    shared_out = "others" if kernel.products[0].wanted is Factor.TABLES else "rows"
    yield f"KERNEL({kernel.name}) {{ FOR_SHARES({shared_out}) {{"
    for number, (linear, wanted, adds) in enumerate(kernel.products):
        arrays = _factors(number)
        components, height, width = linear.components, linear.height, linear.width
        sizes = {Factor.INPUTS: components * height, Factor.TABLES: height * width, Factor.OUTPUTS: components * width}
        if not adds:
            yield f"clear_rows({arrays[wanted]}, {sizes[wanted]}, begin, end);"
        fields = f"{', '.join(arrays.values())}, {components}, {height}, {width}, rows, others, index"
        yield f"add_to_{wanted}((Connection){{{fields}}}, begin, end);"
    yield "}}"
