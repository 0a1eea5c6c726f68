"""Finds the connections whose writes nothing can hold back, such as those of gRPC and of database clients."""

import contextlib
import ipaddress
import socket
import traceback
from collections.abc import Collection
from typing import Any

import psutil

from autobs.probe.network import gate
from autobs.probe.patching import Hook, around

# The asynchronous clients connect in a task of their own, through the last two.
_GUARDED_CLIENTS = ("http.client", "urllib3", "httpcore", "smtplib", "aiohttp", "aiohappyeyeballs", "anyio")
_guarded: set[tuple[str, int]] = set()


def install() -> None:
    @around(socket.socket, "connect", in_children=True)
    def _(connect: Hook, connection: socket.socket, address: Any) -> None:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if isinstance(address, tuple) and any(name.startswith(_GUARDED_CLIENTS) for name in callers):
            _guarded.add(address[:2])
        connect(connection, address)


def unguarded(job_addresses: Collection[str]) -> list[str]:
    """The other machines that this process is connected to. The job's own machines do not count."""
    allowed = [gate.address_of(each) for each in gate.policy.allowed_hosts]
    found = set()
    with contextlib.suppress(psutil.Error):
        for each in psutil.Process().net_connections("tcp"):
            if each.status == psutil.CONN_ESTABLISHED and each.raddr:
                host, port = each.raddr.ip.removeprefix("::ffff:"), each.raddr.port
                is_ours = host in job_addresses or ipaddress.ip_address(host).is_loopback or (host, port) in _guarded
                if not (is_ours or any(only in (None, port) and host in gate.resolve(name) for name, only in allowed)):
                    found.add(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    return sorted(found)
