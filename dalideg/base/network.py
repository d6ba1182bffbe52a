"""Select the network interface on which the ranks of several machines reach each other."""

import ipaddress
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _find_source_address(hosts: Iterable[str]) -> str:
    """Return the local address of the first route to `hosts` that is not loopback, or "" if none."""
    for host in filter(None, hosts):
        with suppress(OSError):
            for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
                with suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(address)  # selects a route, and sends no packet
                    if not _is_loopback(source_address := probe.getsockname()[0]):
                        return source_address
    return ""


def _is_hostname_reachable() -> bool:
    """Return whether gloo's default, the first address of the hostname, is reachable by other machines."""
    try:
        addresses = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    except OSError:
        return False
    return not _is_loopback(str(addresses[0][4][0]))


def select_gloo_interface(store: Any, rank: int, world_size: int) -> None:
    """Set GLOO_SOCKET_IFNAME if gloo would bind to loopback in a job on several machines.

    Every rank must call this. MASTER_ADDR may be loopback on the first machine, so that machine uses its
    route to the address that another rank publishes in `store`.
    """
    if int(os.environ.get("LOCAL_WORLD_SIZE", 0)) == world_size:
        return
    address = _find_source_address([os.environ["MASTER_ADDR"]])
    store.set(f"address/{rank}", address)
    if os.environ.get("GLOO_SOCKET_IFNAME") or _is_hostname_reachable():
        return
    address = address or _find_source_address(
        store.get(f"address/{peer}").decode() for peer in range(world_size)
    )
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if address and any(entry.address == address for entry in entries):
            os.environ["GLOO_SOCKET_IFNAME"] = name
