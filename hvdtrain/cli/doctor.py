"""List versions and devices, and try a collective."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interface", help="network interface between nodes, as cluster.interface")
    parser.add_argument("--gpus", type=int, nargs="+", metavar="ID", help="GPUs of a node's ranks, as `device:`")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.distributed.launchers import is_first_rank, is_one_of_several
    from hvdtrain.reporting import doctor

    if is_first_rank():
        print(doctor.describe_machine(), flush=True)
    if not is_one_of_several():
        print(doctor.prove_two_ranks())
        return 0
    rows = doctor.try_collective(arguments.gpus or "auto", arguments.interface)
    if is_first_rank():
        print(rows)
    return 0
