"""The Triton source of a program: GPU loops around the same formulas as the C kernels.

A launch runs a function once for each point of a grid. This folder calls each such run an instance, as Triton's word
for it, "program", has another meaning here.
"""

from collections.abc import Iterable, Iterator

from hvdtrain.kernels.kernel_types import ConnectionKernel, ConvolutionKernel, Kernel, Loop, MixKernel, RowKernel
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.phases import Phase
from hvdtrain.kernels.program import Program
from hvdtrain.kernels.triton.convolution import convolution_lines, spline_matrix_lines
from hvdtrain.kernels.triton.linear import connection_lines, mix_lines
from hvdtrain.kernels.triton.printer import Printer, function_lines, pointer_names

ITEMS_PER_INSTANCE = 256  # of a row kernel, where an item is one channel of one row
_LONGEST_INLINED = 150  # statements


def module_source(layout: Layout, program: Program, real_bytes: int) -> str:
    """Return the source of the Python module that holds all of a program's kernels."""
    lines = ["import triton", "import triton.language as tl", f"REAL = tl.constexpr(tl.float{8 * real_bytes})"]
    for kernel in program.kernels():
        is_left_to_torch = isinstance(kernel, MixKernel) and real_bytes != 4
        if not is_left_to_torch:
            lines += kernel_lines(kernel, layout)
    if layout.knots:
        lines += spline_matrix_lines(layout.knots, layout.l_max)
    return "\n".join(lines) + "\n"


def kernel_lines(kernel: Kernel, layout: Layout) -> Iterable[str]:
    """Return the source of one kernel. A torch kernel has none."""
    match kernel:
        case ConvolutionKernel():
            return convolution_lines(kernel, layout)
        case RowKernel():
            return _row_kernel(kernel)
        case MixKernel():
            return mix_lines(kernel)
        case ConnectionKernel():
            return connection_lines(kernel)
    return []


def _row_kernel(kernel: RowKernel) -> Iterator[str]:
    """Yield a function for each loop, and one that calls them all on a grid that covers the widest."""
    pointers = pointer_names(kernel)
    calls = []
    for number, loop in enumerate(kernel.loops):
        function = f"_{kernel.name}_{number}"
        body = _row_loop(loop, kernel.phase)
        yield from function_lines(function, "rows", pointers, body, noinline=len(body) > _LONGEST_INLINED)
        if loop.adds:  # loops that add to one array have the same channels, and so the same instances
            calls.append("tl.debug_barrier()")
        calls.append(f"{function}(rows, {', '.join(pointers)})")
    yield from function_lines(kernel.name, "rows", pointers, calls)


def _row_loop(loop: Loop, phase: Phase) -> list[str]:
    printer = Printer()
    printer.lines += [
        f"item = tl.program_id(0).to(tl.int64) * {ITEMS_PER_INSTANCE} + tl.arange(0, {ITEMS_PER_INSTANCE})",
        f"row, c = item // {loop.channels}, item % {loop.channels}",
        "live = row < rows",
    ]

    def load(name: str, its_phase: Phase, position: int) -> str:
        return printer.name(f"tl.load({printer.address(loop, name, its_phase, position, 'row')}, live, 1)")

    name_value = printer.value_namer(load)
    for name, values in loop.results.items():
        for position, value in enumerate(values):
            if name in loop.adds and value == 0:
                continue
            text = name_value(value)
            address = printer.address(loop, name, phase, position, "row")
            if name in loop.adds:
                text = f"tl.load({address}, live, 0) + {text}"
            printer.lines.append(f"tl.store({address}, {text}, live)")
    return printer.lines
