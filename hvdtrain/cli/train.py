"""Train a potential, or resume its run. Works alone and under horovodrun, srun, mpirun or torchrun."""

import argparse

from hvdtrain.training.stopping import catching_signals


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file; `hvdtrain init DIR` writes an example")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", default=[], help="such as training.epochs=50")


def run(arguments: argparse.Namespace) -> int:
    with catching_signals():  # before the slow imports
        from hvdtrain import train

        train(arguments.config, arguments.overrides)
    return 0
