"""Which launcher started this process, read from the environment. Imports neither torch nor Horovod."""

import hashlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Launch:
    """This process's place among those that a launcher started."""

    launcher: str
    rank: int
    size: int
    job: str = ""  # the same in all ranks of one launch, and in no other launch
    one_node: bool = False


@dataclass(frozen=True)
class _Launcher:
    """A launcher, and the environment variables that it sets for each rank."""

    name: str
    rank_variable: str
    size_variable: str
    job_variables: tuple[str, ...] = ()  # whose values tell one launch from another


# Innermost first: horovodrun, torchrun and mpirun may each run inside a SLURM step.
_LAUNCHERS = (
    _Launcher("horovodrun", "HOROVOD_RANK", "HOROVOD_SIZE"),
    _Launcher(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    ),
    _Launcher(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
    ),
    _Launcher("mpirun", "PMI_RANK", "PMI_SIZE", ("PMI_KVSNAME", "SLURM_STEP_ID")),
    # A batch script also has SLURM_PROCID and SLURM_NTASKS, but only srun sets the step's task count.
    _Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_STEP_ID",)),
)
_JOB_VARIABLES = ("HVDTRAIN_JOB_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "PBS_JOBID", "LSB_JOBID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SPECIAL_SLURM_STEPS = 0xFFFFFFF0  # the batch script and salloc's shell have step numbers above this


def detect_launch(environment: Mapping[str, str] = os.environ) -> Launch | None:
    """Return the launch that this process is a rank of, or None if it was started alone."""
    for launcher in _LAUNCHERS:
        rank = environment.get(launcher.rank_variable, "")
        size = environment.get(launcher.size_variable, "")
        if not (rank.isdecimal() and size.isdecimal()):
            continue
        if launcher.name == "srun" and _is_slurm_shell(environment):
            continue
        one_node = _has_one_node(launcher.name, size, environment)
        return Launch(launcher.name, int(rank), int(size), _job_key(launcher, environment), one_node)
    return None


def is_one_of_several() -> bool:
    launch = detect_launch()
    return launch is not None and launch.size > 1


def is_first_rank() -> bool:
    launch = detect_launch()
    return launch is None or launch.rank == 0


def _job_key(launcher: _Launcher, environment: Mapping[str, str]) -> str:
    """Return a name for the launch that all its ranks work out alike."""
    variables = [*launcher.job_variables, *_JOB_VARIABLES, launcher.size_variable]
    values = "|".join(environment.get(name, "") for name in variables)
    return hashlib.sha256(values.encode()).hexdigest()[:16]


def _has_one_node(launcher: str, size: str, environment: Mapping[str, str]) -> bool:
    """Return whether all ranks are known to be on this node."""
    local_sizes = [environment[name] for name in _LOCAL_SIZES if name in environment]
    if local_sizes and launcher != "srun":
        return size in local_sizes
    if launcher == "torchrun" and environment.get("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
        return True
    # srun's tasks pass for another launcher's with --mpi=pmi2, or if a script sets RANK for them.
    return environment.get("SLURM_STEP_NUM_NODES") == "1" and environment.get("SLURM_STEP_NUM_TASKS") == size


def _is_slurm_shell(environment: Mapping[str, str]) -> bool:
    """Return whether this runs in a batch script or the shell of `salloc` or `srun --pty`, where no task will join.

    Variables cannot tell, because `srun` and `sbatch` hand on those of the shell in which they are typed. So this
    looks at the task, the process that SLURM itself started.
    """
    step = environment.get("SLURM_STEP_ID", "0")
    if not step.isdecimal() or int(step) >= _SPECIAL_SLURM_STEPS:
        return True
    if int(environment["SLURM_PROCID"]) > 0:  # only the first task is given the script or the terminal
        return False
    has_pty = "SLURM_PTY_PORT" in environment
    if not environment.get("SLURM_TASK_PID", "").isdecimal():
        return has_pty
    try:
        task = psutil.Process(int(environment["SLURM_TASK_PID"]))
        if _is_batch_script(task):
            return True
        if task.pid == os.getpid() and not hasattr(sys, "ps1"):  # every task runs this program, even with --pty
            return False
        return has_pty and _reads_terminal(task.pid)
    except (psutil.Error, OSError):  # a container hides the task
        return has_pty and any(map(os.isatty, range(3)))


def _is_batch_script(task: psutil.Process) -> bool:
    if any(word.endswith("/slurm_script") for word in task.cmdline()[:3]):
        return True
    with suppress(psutil.Error):  # after `exec`, only slurmstepd's title tells, and a site may hide root's processes
        return ".batch]" in " ".join(psutil.Process(task.ppid()).cmdline())
    return False


def _reads_terminal(process: int) -> bool:
    return Path(f"/proc/{process}/fd/0").readlink().is_relative_to("/dev/pts")


def without_launch() -> dict[str, str]:
    """Return this process's environment for a child that must not take itself for one of the ranks."""
    environment = dict(os.environ)
    for launcher in _LAUNCHERS:
        environment.pop(launcher.rank_variable, None)
        environment.pop(launcher.size_variable, None)
    return environment
