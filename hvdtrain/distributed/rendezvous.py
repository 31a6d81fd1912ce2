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
from typing import Any, NamedTuple, TypeVar

import torch

from hvdtrain.distributed import network
from hvdtrain.distributed.launchers import Launch
from hvdtrain.runtime.errors import ExplainedError
from hvdtrain.runtime.files import cache_folder, explained_write, write_atomically

log = logging.getLogger(__name__)

T = TypeVar("T")

_LARGEST_VALUE = 1 << 24  # bytes


class _Server(NamedTuple):
    """Where rank 0's store listens, as the address file records it."""

    address: str
    port: int
    token: str  # tells this launch's store from whatever a stale address file points at


class _Store(ThreadingHTTPServer):
    """The key-value store of rank 0. It holds each rank's host name, and whatever Gloo puts into it."""

    request_queue_size = 4096  # every rank connects at once

    def __init__(self, address: str, token: str, size: int) -> None:
        super().__init__((address, 0), _Handler)
        self.values: dict[str, bytes] = {}
        self._token = token
        self._size = size

    def server_bind(self) -> None:
        self.socket.bind(self.server_address)  # HTTPServer's own would wait for a reverse DNS look-up
        self.server_address = self.socket.getsockname()

    def lookup(self, key: str) -> bytes | None:
        """Return a key's value or None. The key `hosts` lists each rank's host, which is empty until it checks in."""
        if key != f"/{self._token}/hosts":
            return self.values.get(key)
        hosts = [self.values.get(f"/{self._token}/{rank}", b"").decode() for rank in range(self._size)]
        return json.dumps(hosts).encode()


class _Handler(BaseHTTPRequestHandler):
    """Answers one HTTP request to the store. The path is the key."""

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
    """Arrange that `hvd.init()`, called inside this block, finds the other ranks."""
    if launch.launcher == "horovodrun" or (launch.launcher == "mpirun" and hvd.mpi_built()):
        _make_horovodruns_interfaces_exact()
        yield
        return
    address_file = cache_folder("rendezvous") / f"{launch.job}.json"
    if launch.one_node:  # the user's interface is for traffic between nodes
        interface = None
    with ExitStack() as stack:
        if launch.rank == 0:
            address = network.listening_address(interface, launch.one_node)
            stack.enter_context(_serving(address, address_file, launch.size))
        server, hosts = _wait_for_all_ranks(address_file, launch.rank, timeout)
        interface = network.interface_towards(server.address, interface)
        log.debug("Ranks meet at %s over %s", server.address, interface)
        os.environ.update(horovod_variables(hosts, launch.rank))
        os.environ.update(
            HOROVOD_CONTROLLER="gloo",
            HOROVOD_CPU_OPERATIONS="gloo",
            HOROVOD_GLOO_RENDEZVOUS_ADDR=server.address,
            HOROVOD_GLOO_RENDEZVOUS_PORT=str(server.port),
            HOROVOD_GLOO_IFACE=interface,
        )
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _exactly(interface))
        yield
        hvd.allreduce(torch.zeros(1), name="hvdtrain.met")  # after this, nobody needs the store


def _wait_for_all_ranks(address_file: Path, rank: int, timeout: float) -> tuple[_Server, list[str]]:
    """Check in with rank 0, wait until all ranks have, and return its server and each rank's host."""
    deadline = time.monotonic() + timeout
    server = _poll(lambda: _check_in(address_file, rank), deadline)
    if server is None:
        raise ExplainedError(
            f"Rank {rank} did not reach rank 0 within {timeout:.0f} s. All nodes must see "
            f"{address_file.parent} (HVDTRAIN_CACHE moves it) and share a network (cluster.interface picks it)."
        )
    hosts = _poll(lambda: _hosts_if_complete(server), deadline)
    if hosts is None:
        late_ranks = [other for other, host in enumerate(_hosts(server)) if not host]
        raise ExplainedError(
            f"Ranks {late_ranks} did not start within {timeout:.0f} s. Look for their errors, or raise cluster.timeout."
        )
    return server, hosts


def _make_horovodruns_interfaces_exact() -> None:
    """If it was horovodrun that listed NCCL's interfaces, with Gloo's first, mark them as whole names."""
    interfaces = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if interfaces.split(",")[0] == os.environ.get("HOROVOD_GLOO_IFACE"):
        os.environ["NCCL_SOCKET_IFNAME"] = _exactly(interfaces)


def _exactly(interfaces: str) -> str:
    """Mark interfaces' names as whole. NCCL reads a bare name as a prefix, so that eth1 would match eth10 too."""
    return f"={interfaces}"


def horovod_variables(hosts: list[str], rank: int) -> dict[str, str]:
    """Return the variables that horovodrun would set for `rank`, given the host of every rank."""
    local_rank = hosts[:rank].count(hosts[rank])
    # Horovod's "cross" group is the ranks with the same local rank, one on each host that has so many.
    cross_hosts = [host for host in dict.fromkeys(hosts) if hosts.count(host) > local_rank]
    values = {
        "HOSTNAME": hosts[rank],
        "RANK": rank,
        "SIZE": len(hosts),
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": hosts.count(hosts[rank]),
        "CROSS_RANK": cross_hosts.index(hosts[rank]),
        "CROSS_SIZE": len(cross_hosts),
    }
    return {f"HOROVOD_{name}": str(value) for name, value in values.items()}


@contextmanager
def _serving(address: str, address_file: Path, size: int) -> Iterator[None]:
    """Run the store in a thread, and keep its address in `address_file` meanwhile."""
    token = secrets.token_hex(16)
    with _Store(address, token, size) as store:
        threading.Thread(target=store.serve_forever, args=(0.02,), daemon=True).start()
        try:
            with explained_write(address_file):
                address_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            server = _Server(address, store.server_address[1], token)
            write_atomically(address_file, json.dumps(server._asdict()).encode())
            yield
        finally:
            address_file.unlink(missing_ok=True)
            store.shutdown()


def _check_in(address_file: Path, rank: int) -> _Server | None:
    """Tell rank 0's store this rank's host. Return the server if it is there and belongs to this launch."""
    if address_file not in address_file.parent.iterdir():  # listing makes NFS forget that the file was absent
        return None
    server = _Server(**json.loads(address_file.read_text()))
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    _request(server, "PUT", str(rank), host.encode())
    return server if _hosts(server)[rank] == host else None


def _hosts(server: _Server) -> list[str]:
    return json.loads(_request(server, "GET", "hosts"))


def _hosts_if_complete(server: _Server) -> list[str] | None:
    hosts = _hosts(server)
    return hosts if all(hosts) else None


def _request(server: _Server, method: str, key: str, body: bytes | None = None) -> bytes:
    connection = HTTPConnection(server.address, server.port, timeout=5)  # never through a proxy
    try:
        connection.request(method, f"/{server.token}/{key}", body)
        return connection.getresponse().read()
    finally:
        connection.close()


def _poll(attempt: Callable[[], T | None], deadline: float) -> T | None:
    """Repeat `attempt` until it gives a result, and return that. Return None at the deadline."""
    while time.monotonic() < deadline:
        try:
            result = attempt()
            if result is not None:
                return result
        except (OSError, ValueError, HTTPException):
            pass  # rank 0 is not up yet, or the address file is a killed job's
        time.sleep(0.1)
    return None
