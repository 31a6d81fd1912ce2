"""Build and install Horovod for the torch in this environment."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rebuild", action="store_true", help="compile even if a matching wheel is cached")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.distributed.diagnosis import prove_two_ranks
    from hvdtrain.distributed.installer import install_horovod

    install_horovod(rebuild=arguments.rebuild)
    print(prove_two_ranks())
    return 0
