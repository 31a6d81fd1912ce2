"""Run a LAMMPS input with a model's forces, or build the pair style for your own `lmp`."""

import argparse
from pathlib import Path

from hvdtrain.deploy.lammps.launch import run_input
from hvdtrain.deploy.lammps.plugin import plugin_path
from hvdtrain.distributed.launchers import is_first_rank
from hvdtrain.runtime.errors import ExplainedError, InputError, show

_SETTINGS = ("elements", "head", "device", "dtype", "charge", "spin", "reference_energies", "trust_code")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help="a model.safetensors, or its run folder")
    parser.add_argument("input", metavar="INPUT", nargs="?", type=Path, help="a LAMMPS input; it needs no pair_style")
    parser.add_argument("--plugin", action="store_true", help="only print the plugin's path, after building it")
    parser.add_argument("--headers", metavar="FOLDER", type=Path, help="`src` of the source code of your own lmp")
    parser.add_argument("--lmp", "--library", metavar="PATH", type=Path, help="the lmp to run, or its liblammps.so")
    parser.add_argument("--elements", nargs="+", metavar="X", help="of types 1, 2, ... (default: by their masses)")
    parser.add_argument("--var", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="as lmp -var")
    parser.add_argument("--partition", nargs="+", metavar="NxM", help="as lmp -partition")
    parser.add_argument("--head", metavar="NAME", help="which of the model's heads to use")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--dtype", choices=("float32", "float64"), help="by default, what the model was trained in")
    parser.add_argument("--charge", type=float, help="the total charge, for a model that knows several")
    parser.add_argument("--spin", type=float, help="the spin multiplicity, likewise")
    parser.add_argument(
        "--no-reference-energies", dest="reference_energies", action="store_false", help="leave those out of the energy"
    )
    parser.add_argument("--trust-code", action="store_true", help="import the factory that the model names")


def run(arguments: argparse.Namespace) -> int:
    try:
        if arguments.plugin:
            print(plugin_path(arguments.headers))
        else:
            _run_input(arguments)
    except ExplainedError as error:  # these ranks are LAMMPS's, so they do not meet through Horovod to report it
        if is_first_rank():
            show(str(error))
        return error.exit_status
    return 0


def _run_input(arguments: argparse.Namespace) -> None:
    if arguments.input is None:
        raise InputError("Give a model and an input, as in `hvdtrain lammps runs/first in.lammps`, or --plugin.")
    settings = {name: getattr(arguments, name) for name in _SETTINGS}
    settings["models"] = [str(Path(arguments.model).expanduser().absolute())]  # the input may change the directory
    options = ["-partition", *arguments.partition] if arguments.partition else []
    for name, value in arguments.var:
        options += ["-var", name, value]
    run_input(arguments.input, settings, arguments.lmp, arguments.headers, options)
