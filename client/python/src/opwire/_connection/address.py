"""Addresses as callers give them, and the replicas that they stand for."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from opwire._errors import invalid

Resolver: TypeAlias = Callable[[str], Iterable[str]]
"""Takes "NAME:PORT", and gives an "IP:PORT" for each replica."""


class Address(NamedTuple):
    text: str
    name: str = ""
    """The host, if it is to be resolved. gRPC takes any other address as one server."""
    is_local: bool = False


def parse_addresses(given: str | Iterable[str]) -> list[Address]:
    texts = (given if isinstance(given, str) else ",".join(given)).split(",")
    addresses = [_parse(text.strip()) for text in texts if text.strip()]
    if not addresses:
        raise invalid("no address is given; expected HOST:PORT")
    return addresses


def resolve_with_dns(address: str) -> list[str]:
    host, _, port = address.rpartition(":")
    ips = [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ips]


def _parse(text: str) -> Address:
    if text.startswith(("unix:", "unix-abstract:")):
        return Address(text, is_local=True)
    parts = re.fullmatch(r"(?:dns:///)?((\[[^]]+\]|[^:/\s]+):(\d{1,5}))", text)
    if parts is None or int(parts[3]) > 65535:
        raise invalid(f"the address {text!r} is not HOST:PORT, [IPV6]:PORT or unix:PATH")
    text, host = parts[1], parts[2].strip("[]")
    if host.lower() == "localhost":
        return Address(text, is_local=True)
    try:
        return Address(text, is_local=ipaddress.ip_address(host).is_loopback)
    except ValueError:
        return Address(text, name=host)
