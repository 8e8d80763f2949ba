"""The `opwire` command."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import grpc

import opwire
from opwire._client import DEFAULT_ADDRESS
from opwire._connection import AccessOptions
from opwire.cli import describe, run

_EXAMPLES = """\
examples:
  opwire status
  opwire ops conv2d
  opwire run conv2d x.npy w.npy --attr strides=2 --output-grad dy.npy --out results/
"""


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else list(argv))
    try:
        access: Any = {name: vars(arguments).get(name) for name in AccessOptions.__annotations__}
        with opwire.Client(arguments.address, **access) as client:
            arguments.handler(client, arguments)
    except opwire.Error as error:
        print(f"opwire: {error}", file=sys.stderr)
        if error.code == grpc.StatusCode.UNAVAILABLE and not re.search(
            "TLS|certificate", error.message
        ):
            print("Start opwire-server, or give its HOST:PORT with --address.", file=sys.stderr)
        elif error.code == grpc.StatusCode.UNAUTHENTICATED:
            print("Give a token with --token-file, or in $OPWIRE_TOKEN.", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"opwire: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="opwire",
        description="Runs tensor ops on an opwire server.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"opwire {opwire.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    run.add_command(commands.add_parser)
    describe.add_commands(commands.add_parser)
    # Connection options may come before the command or after it.
    for each in (parser, *commands.choices.values()):
        _add_connection_options(each)
    defaults = argparse.Namespace(address=os.environ.get("OPWIRE_ADDRESS") or DEFAULT_ADDRESS)
    return parser.parse_args(argv, defaults)


def _add_connection_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "connection",
        "Defaults come from $OPWIRE_ADDRESS, $OPWIRE_TOKEN, and for the rest from variables\n"
        "such as $OPWIRE_CLIENT_TOKEN_FILE.",
        argument_default=argparse.SUPPRESS,
    ).add_argument
    add(
        "--address",
        metavar="HOST:PORT",
        help=f"the server, or replicas with commas between them (default: {DEFAULT_ADDRESS})",
    )
    add("--token", help="a bearer token; other users of this machine can see a command line")
    add("--token-file", metavar="FILE", help="a file that holds the token")
    add("--tls", action="store_true", help="encrypt; each --tls- option implies it")
    add("--tls-ca", metavar="FILE", help="the authorities to trust (default: the system's)")
    add("--tls-cert", metavar="FILE", help="this client's certificate")
    add("--tls-key", metavar="FILE", help="that certificate's key")
    add("--tls-server-name", metavar="NAME", help="the name on the server's certificate")
    add("--insecure", action="store_true", help="let a token travel unencrypted beyond loopback")
