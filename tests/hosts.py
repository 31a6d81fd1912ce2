"""Two hosts on one machine: each has its own network, name and mounts, and a cable joins them. It needs root."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests import harness

ADDRESSES = {"alpha": "10.77.0.1", "beta": "10.77.0.2"}


class Hosts:
    def __init__(self, folder):
        self._folder = folder
        self._holders = {}
        names = folder / "hosts"
        names.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items()))
        for name in ADDRESSES:
            set_up = f'hostname {name} && mount --bind "$0" /etc/hosts && ip link set lo up && echo ready && exec cat'
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", set_up, names]
            holder = self._holders[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert holder.stdout.readline() == b"ready\n", "these tests need root, util-linux and iproute2"
        self.run("alpha", f"ip link add eth0 type veth peer name eth0 netns {self._holders['beta'].pid}")
        for name, ip in ADDRESSES.items():
            self.run(name, f"ip address add {ip}/24 dev eth0 && ip link set eth0 up")
        (folder / "entrances.json").write_text(json.dumps({name: self._entrance(name) for name in ADDRESSES}))
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {sys.executable} -m tests.programs.ssh {folder} "$@"\n')
        (folder / "ssh").chmod(0o755)

    def run(self, name, script):
        return subprocess.run([*self._entrance(name), "sh", "-c", script], check=True, capture_output=True, text=True)

    def launch(self, slots, *command, **env):
        """Start horovodrun on alpha, with that many ranks on each host."""
        listing = ",".join(f"{name}:{count}" for name, count in zip(ADDRESSES, slots, strict=True))
        launcher = ["horovodrun", "--disable-cache", "-np", sum(slots), "-H", listing]
        path = f"{self._folder}:{Path(sys.executable).parent}:/usr/bin:/bin"
        return harness.Job(None, *self._entrance("alpha"), *launcher, *command, env=env | {"PATH": path})

    def processes(self, name):
        """All that run on a host."""
        holder = self._holders[name].pid
        network = Path(f"/proc/{holder}/ns/net").readlink()
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != holder and Path(f"/proc/{process.pid}/ns/net").readlink() == network:
                    found.append(process)
        return found

    def kill(self, name):
        for process in self.processes(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def close(self):
        for name, holder in self._holders.items():
            self.kill(name)
            holder.communicate()

    def _entrance(self, name):
        return ["nsenter", "--target", str(self._holders[name].pid), "--net", "--uts", "--mount", "--wd"]
