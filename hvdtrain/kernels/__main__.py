"""Print the steps or the generated source of a NequIP network's fused kernels. Nothing is compiled."""

import argparse
from collections.abc import Iterator, Sequence

import torch

from hvdtrain.kernels.c import source as c_source
from hvdtrain.kernels.c.kernels import CKernels
from hvdtrain.kernels.harmonics import clebsch_gordan, terms_by_degrees
from hvdtrain.kernels.layout import Layout
from hvdtrain.kernels.program import Program, plan_program
from hvdtrain.kernels.triton import source as triton_source
from hvdtrain.kernels.triton.kernels import TritonKernels

_HIGHEST_DEGREE = 3
_MOST_LAYERS = 100


def main(command_line: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(command_line)
    if not 1 <= len(options.features) <= _HIGHEST_DEGREE + 1 or min(options.features) < 1:
        parser.error(f"--features takes a positive width for each degree from 0 to at most {_HIGHEST_DEGREE}.")
    if not 1 <= options.layers <= _MOST_LAYERS:
        parser.error(f"--layers must be from 1 to {_MOST_LAYERS}.")
    if options.knots < 0:
        parser.error("--knots must be 0 or more.")

    layout = Layout.plan(options.layers, options.features, options.parity, options.knots or None)
    terms = terms_by_degrees({degrees: torch.tensor(clebsch_gordan(degrees)) for degrees in layout.degrees})
    is_triton = options.show == "triton"
    program = plan_program(layout, terms, TritonKernels.gradient_by_pair if is_triton else CKernels.gradient_by_pair)
    real_bytes = 8 if options.float64 else 4

    if options.show == "steps":
        print("\n".join(_step_lines(layout, program)))
    elif options.kernel is None:
        whole_source = triton_source.module_source if is_triton else c_source.library_source
        print(whole_source(layout, program, real_bytes), end="")
    else:
        kernels = {kernel.name: kernel for kernel in program.kernels()}
        if options.kernel not in kernels:
            parser.error(f"There is no kernel {options.kernel}. The kernels are {', '.join(kernels)}.")
        kernel_lines = triton_source.kernel_lines if is_triton else c_source.kernel_lines
        print("\n".join(kernel_lines(kernels[options.kernel], layout)))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m hvdtrain.kernels", description=__doc__)
    parser.add_argument("show", choices=["steps", "c", "triton"], help="each layer's steps, or the source")
    parser.add_argument("--kernel", metavar="NAME", help="print the source of one kernel, such as gate0_adjoint")
    parser.add_argument("--layers", type=int, default=2, help="the number of layers (default: 2)")
    parser.add_argument("--features", type=int, nargs="+", default=[8, 4], help="channels by degree (default: 8 4)")
    parser.add_argument("--knots", type=int, default=16, help="the spline's intervals, or 0 for none (default: 16)")
    parser.add_argument("--parity", action="store_true", help="have features of both parities")
    parser.add_argument("--float64", action="store_true", help="generate the source for float64")
    return parser


def _step_lines(layout: Layout, program: Program) -> Iterator[str]:
    """Yield every kernel of every distinct layer, with the arrays that it takes."""
    for layer, layer_program in program.layers.items():
        yield f"layer {layout.layers.index(layer)}"
        for step in layer_program.steps:
            yield f"  {step.name}"
            for kernels in step.kernels.values():
                for kernel in kernels:
                    arrays = ", ".join(f"{name}:{phase}" for name, phase in kernel.arrays)
                    yield f"    {kernel.name}({arrays})"


if __name__ == "__main__":
    main()
