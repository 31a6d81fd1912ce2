"""A real two-node SLURM cluster on loopback, with all of its files in one folder."""

import getpass
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from tests.harness import free_port, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "squeue")

_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
TmpFS={folder}/tmp-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/%n.log
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=one,two Default=YES MaxTime=INFINITE State=UP GraceTime=300
PartitionName=urgent Nodes=one,two MaxTime=INFINITE State=UP PriorityTier=2
"""


class Cluster:
    def __init__(self, folder):
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, check=True):
        result = subprocess.run(
            list(map(str, command)), env=self.environment, capture_output=True, text=True, timeout=200
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result.stdout.strip()

    def job(self, number):
        return dict(field.split("=", 1) for field in self("scontrol", "show", "job", number).split() if "=" in field)


@contextmanager
def running_cluster(folder):
    facts = {"host": socket.gethostname().split(".")[0], "user": getpass.getuser(), "folder": folder}
    (folder / "slurm.conf").write_text(_CONFIG.format(ports=[free_port() for _ in range(3)], **facts))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    cluster = Cluster(folder)
    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((folder / "daemons.log").open("a"))
            daemon = subprocess.Popen(command, env=cluster.environment, stdout=log, stderr=log)
            stack.callback(stack.enter_context(daemon).kill)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, timeout=20)
        start("slurmctld", "-D")
        for node in ("one", "two"):
            (folder / f"tmp-{node}").mkdir()  # PMIx takes each node's to be its own
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster("sinfo", "-h", "-o", "%D %t", check=False) == "2 idle", timeout=60)
        try:
            yield cluster
        finally:
            cluster("scancel", "--signal=KILL", f"--user={facts['user']}", check=False)
