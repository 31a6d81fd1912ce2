"""Run a LAMMPS input with a model's forces."""

import argparse
import sys
from pathlib import Path

from hvdtrain.cli.evaluate import add_model_arguments
from hvdtrain.deploy.lammps_loading import restart_with_runtimes_of
from hvdtrain.distributed.launchers import is_one_of_several
from hvdtrain.runtime.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("input", metavar="INPUT", type=Path, help="a LAMMPS input; it needs no pair_style")
    parser.add_argument("--elements", nargs="+", metavar="X", help="of types 1, 2, ... (default: by their masses)")
    parser.add_argument("--var", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="as lmp -var")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--library", help="the path of liblammps.so, if it is not found")


def run(arguments: argparse.Namespace) -> int:
    if is_one_of_several():
        raise InputError("`hvdtrain lammps` runs on one process. Start it without a launcher.")
    if sys.argv[1:2] == ["lammps"]:  # a program that only calls `main` must not be started again
        restart_with_runtimes_of(arguments.library)

    from hvdtrain.deploy.calculator import Calculator
    from hvdtrain.deploy.lammps_driver import run_input

    calculator = Calculator(arguments.model, arguments.device, trust_code=arguments.trust_code, head=arguments.head)
    options = [word for name, value in arguments.var for word in ("-var", name, value)]
    run_input(calculator, arguments.input, arguments.elements, arguments.library, options)
    return 0
