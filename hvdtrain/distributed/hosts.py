"""Telling which hosts a job has lost, by the connections to them that are gone."""

import socket
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil


class HostConnections:
    """How many connections this rank had to each other host when the ranks met."""

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        """All ranks make one together. `gather` returns a JSON value from each."""
        connections = _connections()
        addresses = sorted({connection.laddr.ip for connection in connections})
        reports = gather([socket.gethostname(), addresses])
        self._host_of_address: dict[str, str] = {}
        for host, its_addresses in reports:
            self._host_of_address |= {address: host for address in its_addresses if address not in addresses}
        self._at_first = self._counts(connections)

    def lost(self) -> list[str]:
        """Return the hosts to which a connection has been closed since."""
        return sorted(self._at_first - self._counts(_connections()))

    def _counts(self, connections: list[Any]) -> Counter[str]:
        addresses = [connection.raddr.ip for connection in connections]
        return Counter(self._host_of_address[address] for address in addresses if address in self._host_of_address)


def _connections() -> list[Any]:
    connections = psutil.Process().net_connections("tcp")
    return [connection for connection in connections if connection.status == psutil.CONN_ESTABLISHED]
