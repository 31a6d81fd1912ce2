"""Lets Horovod's Gloo build start under srun, mpirun and torchrun, with no ssh and no host list.

Rank 0 serves the small key-value store through which Gloo's ranks exchange addresses, and leaves its own
address in a file. Horovod's server is not used because it listens on every interface for the whole job.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch

from hvdtrain.distributed import network
from hvdtrain.distributed.launchers import Launch
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import cache_folder, explained_write, write_atomically

log = logging.getLogger(__name__)

T = TypeVar("T")

_LARGEST_VALUE = 1 << 24


class _Store(ThreadingHTTPServer):
    request_queue_size = 4096  # every rank connects at once

    def __init__(self, address: str, token: str, size: int) -> None:
        super().__init__((address, 0), _Handler)
        self.values: dict[str, bytes] = {}
        self._token, self._size = token, size

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # HTTPServer's own would wait for a reverse DNS look-up
        self.server_address = self.socket.getsockname()

    def lookup(self, key: str) -> bytes | None:
        if key != f"/{self._token}/hosts":
            return self.values.get(key)
        hosts = [self.values.get(f"/{self._token}/{rank}", b"").decode() for rank in range(self._size)]
        return json.dumps(hosts).encode()


class _Handler(BaseHTTPRequestHandler):
    server: _Store
    timeout = 10

    def do_GET(self) -> None:
        self._answer(self.server.lookup(self.path))

    def do_PUT(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > _LARGEST_VALUE:
            return self._answer(None)
        self.server.values[self.path] = self.rfile.read(int(length))
        return self._answer(b"")

    def do_DELETE(self) -> None:  # Gloo's farewell; the whole store goes soon after
        self._answer(b"")

    def _answer(self, body: bytes | None) -> None:
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_: Any) -> None:
        """Thousands of requests are normal here, and none is news."""


@contextmanager
def meeting(hvd: ModuleType, launch: Launch, timeout: float, interface: str | None) -> Iterator[None]:
    """Inside this, `hvd.init()` finds the other ranks."""
    if launch.launcher == "horovodrun" or (launch.launcher == "mpirun" and hvd.mpi_built()):
        # horovodrun lists whole names, its own interface first.
        if (names := os.environ.get("NCCL_SOCKET_IFNAME", "")).split(",")[0] == os.environ.get("HOROVOD_GLOO_IFACE"):
            os.environ["NCCL_SOCKET_IFNAME"] = _exactly(names)
        yield
        return
    address_file = cache_folder("rendezvous") / f"{launch.job}.json"
    deadline = time.monotonic() + timeout
    if launch.one_node:  # the chosen interface is for traffic between nodes
        interface = None
    with ExitStack() as stack:
        if launch.rank == 0:
            address = network.listening_address(interface, launch.one_node)
            stack.enter_context(_serving(address, address_file, launch.size))
        server = _poll(lambda: _check_in(address_file, launch.rank), deadline)
        if server is None:
            raise ExplainedError(
                f"Rank {launch.rank} did not reach rank 0 within {timeout:.0f} s. All nodes must see "
                f"{address_file.parent} (HVDTRAIN_CACHE moves it) and share a network (cluster.interface picks it)."
            )
        hosts = _poll(lambda: found if all(found := _hosts(server)) else None, deadline)
        if hosts is None:
            late = [rank for rank, host in enumerate(_hosts(server)) if not host]
            raise ExplainedError(
                f"Ranks {late} did not start within {timeout:.0f} s. Look for their errors, or raise cluster.timeout."
            )
        interface = network.interface_towards(server["address"], interface)
        log.debug("Ranks meet at %s over %s", server["address"], interface)
        os.environ.update(horovod_variables(hosts, launch.rank))
        os.environ.update(
            HOROVOD_CONTROLLER="gloo",
            HOROVOD_CPU_OPERATIONS="gloo",
            HOROVOD_GLOO_RENDEZVOUS_ADDR=server["address"],
            HOROVOD_GLOO_RENDEZVOUS_PORT=str(server["port"]),
            HOROVOD_GLOO_IFACE=interface,
        )
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _exactly(interface))
        yield
        hvd.allreduce(torch.zeros(1), name="hvdtrain.met")  # after this, nobody needs the store


def _exactly(interfaces: str) -> str:
    """NCCL reads a bare name as a prefix, so that eth1 would match eth10 too."""
    return f"={interfaces}"


def horovod_variables(hosts: list[str], rank: int) -> dict[str, str]:
    """What horovodrun would tell `rank`, given the host of every rank."""
    local_rank = hosts[:rank].count(hosts[rank])
    peers = [host for host in dict.fromkeys(hosts) if hosts.count(host) > local_rank]
    values = {
        "HOSTNAME": hosts[rank],
        "RANK": rank,
        "SIZE": len(hosts),
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": hosts.count(hosts[rank]),
        "CROSS_RANK": peers.index(hosts[rank]),
        "CROSS_SIZE": len(peers),
    }
    return {f"HOROVOD_{name}": str(value) for name, value in values.items()}


@contextmanager
def _serving(address: str, address_file: Path, size: int) -> Iterator[None]:
    token = secrets.token_hex(16)  # tells this launch's server from whatever a stale address file points at
    with _Store(address, token, size) as store:
        threading.Thread(target=store.serve_forever, args=(0.02,), daemon=True).start()
        try:
            with explained_write(address_file):
                address_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            server = {"address": address, "port": store.server_address[1], "token": token}
            write_atomically(address_file, json.dumps(server).encode())
            yield
        finally:
            address_file.unlink(missing_ok=True)
            store.shutdown()


def _check_in(address_file: Path, rank: int) -> dict[str, Any] | None:
    if address_file not in address_file.parent.iterdir():  # listing makes NFS forget that the file was absent
        return None
    server = json.loads(address_file.read_text())
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    _request(server, "PUT", str(rank), host.encode())
    return server if _hosts(server)[rank] == host else None


def _hosts(server: dict[str, Any]) -> list[str]:
    return json.loads(_request(server, "GET", "hosts"))


def _request(server: dict[str, Any], method: str, key: str, body: bytes | None = None) -> bytes:
    connection = HTTPConnection(server["address"], server["port"], timeout=5)  # never through a proxy
    try:
        connection.request(method, f"/{server['token']}/{key}", body)
        return connection.getresponse().read()
    finally:
        connection.close()


def _poll(attempt: Callable[[], T | None], deadline: float) -> T | None:
    while time.monotonic() < deadline:
        try:
            if (result := attempt()) is not None:
                return result
        except (OSError, ValueError, HTTPException):
            pass  # rank 0 is not up yet, or the address file is a killed job's
        time.sleep(0.1)
    return None
