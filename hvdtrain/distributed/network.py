"""Which address and network interface a rank uses."""

import ipaddress
import logging
import socket

import psutil

from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)


def listening_address(interface: str | None, one_node: bool) -> str:
    """Where rank 0 waits for the others: on one interface, and on loopback if they are all local."""
    if one_node:
        return "127.0.0.1"
    addresses = _addresses(interface)
    if interface:
        return addresses[interface]
    outward = {name: ip for name, ip in addresses.items() if not ipaddress.ip_address(ip).is_loopback}
    if not outward:
        raise InputError("This node has no IPv4 network but loopback. If that is meant, set cluster.interface.")
    try:
        own = socket.gethostbyname(socket.gethostname())
    except OSError:
        own = None
    name = next((name for name, ip in outward.items() if ip == own), next(iter(outward)))
    log.info("Nodes talk over %s (%s). cluster.interface chooses another network.", name, outward[name])
    return outward[name]


def interface_towards(address: str, interface: str | None) -> str:
    """The chosen interface if there is one, or else the one that routes to `address`."""
    addresses = _addresses(interface)
    if interface:
        return interface
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only consults the routing table; nothing is sent
        own = probe.getsockname()[0]
    for name, ip in addresses.items():
        if ip == own:
            return name
    raise InputError(f"No interface leads to rank 0 at {address}. Set cluster.interface to one of {addresses}.")


def _addresses(required: str | None) -> dict[str, str]:
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET and name in up
    }
    if required and required not in addresses:
        raise InputError(
            f"cluster.interface is {required}, but {socket.gethostname()} has no such IPv4 interface. "
            f"Choose one of {', '.join(addresses)}."
        )
    return addresses
