"""Reads network addresses as people type them, and finds this machine's own."""

from __future__ import annotations

import ipaddress
import os
import re
import socket

from sdnet_proto.errors import SdnetError

DEFAULT_PORT = 7733
EVERYWHERE = ("0.0.0.0", "::")  # the hosts that mean every interface
_ADDRESS = re.compile(r"(?:[a-z]+://)?(?:\[([0-9a-f:.]+(?:%[^\]]+)?)\]|([\w.-]+))(?::([0-9]{1,5}))?/?", re.IGNORECASE)
# Android's stand-in for IPv4 on an IPv6 mobile network. Nobody else can reach it.
_TRANSLATED = ipaddress.ip_network("192.0.0.0/29")
_MULTICAST_DNS = ("224.0.0.251", 5353)


def is_ip(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def split_address(text: str) -> tuple[str, int]:
    """Read HOST:PORT, [IPv6]:PORT, or a host alone for the default port."""
    text = text.strip()
    if is_ip(text):
        return text, DEFAULT_PORT
    match = _ADDRESS.fullmatch(text) if len(text) < 300 else None
    if match is None or (match[1] and not is_ip(match[1])) or not 0 < int(match[3] or DEFAULT_PORT) < 1 << 16:
        raise SdnetError(
            f"{text[:80]!r} is not a worker's address", remedy=f"write one like 192.168.1.20:{DEFAULT_PORT}"
        )
    return match[1] or match[2], int(match[3] or DEFAULT_PORT)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def confined_interface() -> str | None:
    """The one address to which SDNET_INTERFACE confines listening and discovery. An interface's name works too."""
    given = os.environ.get("SDNET_INTERFACE", "").strip()
    if not given or is_ip(given):
        return given or None
    interfaces = interface_addresses()
    if not interfaces.get(given):
        known = ", ".join(f"{name} ({', '.join(found)})" for name, found in interfaces.items() if found)
        raise SdnetError(f"SDNET_INTERFACE={given[:80]} is not an address or interface of this machine: {known}")
    return interfaces[given][0]


def interface_addresses() -> dict[str, list[str]]:
    import psutil  # slow to import

    try:
        listed = psutil.net_if_addrs()
    except OSError:  # Android refuses
        return {}
    return {name: [each.address for each in found if each.family == socket.AF_INET] for name, found in listed.items()}


def own_addresses() -> list[str]:
    """The IPv4 addresses that others might dial, or loopback on a machine that has none."""
    found = [address for addresses in interface_addresses().values() for address in addresses] or routed_address()
    parsed = map(ipaddress.ip_address, dict.fromkeys(found))
    return [str(each) for each in parsed if not each.is_loopback and each not in _TRANSLATED] or ["127.0.0.1"]


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if is_ip(host) else host.lower() == "localhost"


def routed_address() -> list[str]:
    """Connecting a datagram socket sends nothing, but makes the system choose the address it would send from."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(_MULTICAST_DNS)
            return [probe.getsockname()[0]]
    except OSError:
        return []
