"""Run a LAMMPS input with a model's forces."""

import argparse
import sys
from pathlib import Path

from hvdtrain.cli.evaluate import add_model_arguments
from hvdtrain.deploy.lammps.loading import restart_with_runtimes_of
from hvdtrain.distributed.launchers import is_one_of_several


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("input", metavar="INPUT", type=Path, help="a LAMMPS input; it needs no pair_style")
    parser.add_argument("--elements", nargs="+", metavar="X", help="of types 1, 2, ... (default: by their masses)")
    parser.add_argument("--var", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="as lmp -var")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--dtype", choices=("float32", "float64"), help="by default, what the model was trained in")
    parser.add_argument("--library", help="the path of liblammps.so, if it is not found")


def run(arguments: argparse.Namespace) -> int:
    if sys.argv[1:2] == ["lammps"]:  # a program that only calls `main` must not be started again
        restart_with_runtimes_of(arguments.library)

    from hvdtrain.deploy.calculator import Calculator
    from hvdtrain.deploy.lammps.calculator import DomainCalculator
    from hvdtrain.deploy.lammps.driver import run_input
    from hvdtrain.distributed.failures import failing_together

    lammps_options = []
    for name, value in arguments.var:
        lammps_options += ["-var", name, value]
    calculator_class = DomainCalculator if is_one_of_several() else Calculator
    with failing_together():
        calculator = calculator_class(
            arguments.model,
            device=arguments.device,
            trust_code=arguments.trust_code,
            dtype=arguments.dtype,
            head=arguments.head,
        )
        run_input(calculator, arguments.input, arguments.elements, arguments.library, lammps_options)
    return 0
