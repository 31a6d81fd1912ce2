"""Which address and network interface a rank uses."""

import ipaddress
import logging
import socket

import psutil

from hvdtrain.runtime.errors import InputError

log = logging.getLogger(__name__)


def listening_address(interface: str | None, one_node: bool) -> str:
    """Return the address at which rank 0 waits for the others. It is loopback if they are all local."""
    if one_node:
        return "127.0.0.1"
    addresses = _addresses(interface)
    if interface:
        return addresses[interface]
    outward = {name: ip for name, ip in addresses.items() if not ipaddress.ip_address(ip).is_loopback}
    if not outward:
        raise InputError("This node has no IPv4 network but loopback. If that is meant, set cluster.interface.")
    interface = _interface_of_host_name(outward) or next(iter(outward))
    log.info("Nodes talk over %s (%s). cluster.interface chooses another network.", interface, outward[interface])
    return outward[interface]


def interface_towards(address: str, interface: str | None) -> str:
    """Return the user's interface if there is one, or else the one that routes to `address`."""
    addresses = _addresses(interface)
    if interface:
        return interface
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # only consults the routing table; nothing is sent
        local_address = probe.getsockname()[0]
    interface = _interface_with(local_address, addresses)
    if interface is None:
        raise InputError(f"No interface leads to rank 0 at {address}. Set cluster.interface to one of {addresses}.")
    return interface


def _interface_of_host_name(addresses: dict[str, str]) -> str | None:
    try:
        return _interface_with(socket.gethostbyname(socket.gethostname()), addresses)
    except OSError:
        return None


def _interface_with(address: str, addresses: dict[str, str]) -> str | None:
    for name, ip in addresses.items():
        if ip == address:
            return name
    return None


def _addresses(required: str | None) -> dict[str, str]:
    """Return the first IPv4 address of each interface that is up. Refuse if the `required` one is not among them."""
    interfaces_up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    addresses: dict[str, str] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family == socket.AF_INET and name in interfaces_up:
                addresses.setdefault(name, entry.address)
    if required and required not in addresses:
        raise InputError(
            f"cluster.interface is {required}, but {socket.gethostname()} has no such IPv4 interface. "
            f"Choose one of {', '.join(addresses)}."
        )
    return addresses
