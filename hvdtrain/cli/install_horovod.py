"""Build and install Horovod for the torch in this environment."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    build = parser.add_mutually_exclusive_group()
    build.add_argument("--nccl", action="store_true", default=None, help="with NCCL (the default if torch has CUDA)")
    build.add_argument("--cpu", action="store_false", default=None, dest="nccl", help="without NCCL")
    parser.add_argument("--mpi", action="store_true", help="with MPI too; mpirun works without this")
    parser.add_argument("--rebuild", action="store_true", help="compile even if a matching wheel is cached")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.distributed.self_test import try_nccl, try_two_ranks
    from hvdtrain.install.installer import install_horovod

    install_horovod(arguments.nccl, arguments.mpi, arguments.rebuild)
    print(try_two_ranks(), flush=True)
    verdict = try_nccl()
    if verdict:
        print(verdict)
    return 0
