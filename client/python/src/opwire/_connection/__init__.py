"""Carries requests to servers. Nothing here knows about ops, graphs or handles."""

from opwire._connection.access import Access, AccessOptions
from opwire._connection.address import Resolver, parse_addresses, resolve_with_dns
from opwire._connection.call import Call, Decoder, Outgoing, SessionHandle
from opwire._connection.channel import Settings
from opwire._connection.connection import Connection

__all__ = [
    "Access",
    "AccessOptions",
    "Call",
    "Connection",
    "Decoder",
    "Outgoing",
    "Resolver",
    "SessionHandle",
    "Settings",
    "parse_addresses",
    "resolve_with_dns",
]
