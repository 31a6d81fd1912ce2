"""List versions and devices, and try a collective."""

import argparse

from hvdtrain.runtime.errors import ExplainedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interface", help="network interface between nodes, as cluster.interface")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--cpu", action="store_true", help="leave the GPUs alone")
    where.add_argument("--gpus", type=int, nargs="+", metavar="ID", help="GPUs of a node's ranks, as `device:`")


def run(arguments: argparse.Namespace) -> int:
    from hvdtrain.distributed.launchers import is_first_rank, is_one_of_several
    from hvdtrain.reporting import doctor

    if is_first_rank():
        print(doctor.describe_machine(gpus=not arguments.cpu), flush=True)
    if not is_one_of_several():
        _try_alone(arguments)
        return 0
    rows = doctor.try_collective("cpu" if arguments.cpu else arguments.gpus or "auto", arguments.interface)
    if is_first_rank():
        print(rows)
    return 0


def _try_alone(arguments: argparse.Namespace) -> None:
    from hvdtrain.distributed import engine, self_test
    from hvdtrain.reporting import doctor

    if not arguments.cpu and (problem := doctor.gpu_problem()):
        raise ExplainedError(f"{problem} `hvdtrain doctor --cpu` checks the rest.")
    if engine.horovod_problem() == engine.NOT_INSTALLED:
        print("One process works without Horovod. To train with several, run `hvdtrain install-horovod`.")
        return
    print(self_test.try_two_ranks(), flush=True)
    if not arguments.cpu and (verdict := self_test.try_nccl(arguments.gpus)):
        print(verdict)
