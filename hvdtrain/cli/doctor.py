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
    gpus = arguments.gpus or "auto"
    table = doctor.try_collective("cpu" if arguments.cpu else gpus, arguments.interface)
    if is_first_rank():
        print(table)
    return 0


def _try_alone(arguments: argparse.Namespace) -> None:
    """Without a launcher, check the GPUs and start small jobs that try Horovod and NCCL."""
    from hvdtrain.distributed import engine, self_test
    from hvdtrain.reporting import doctor

    gpu_problem = None if arguments.cpu else doctor.gpu_problem()
    if gpu_problem:
        raise ExplainedError(f"{gpu_problem} `hvdtrain doctor --cpu` checks the rest.")
    if engine.horovod_problem() == engine.NOT_INSTALLED:
        print("One process works without Horovod. To train with several, run `hvdtrain install-horovod`.")
        return
    print(self_test.try_two_ranks(), flush=True)
    if arguments.cpu:
        return
    verdict = self_test.try_nccl(arguments.gpus)
    if verdict:
        print(verdict)
