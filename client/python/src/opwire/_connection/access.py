"""Who the client is, and whom it trusts."""

from __future__ import annotations

import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias, TypedDict

import grpc

from opwire._errors import invalid

File: TypeAlias = str | os.PathLike[str]

_MAX_TOKEN_LENGTH = 4096


class AccessOptions(TypedDict, total=False):
    token: str | None
    token_file: File | None
    tls: bool | None
    tls_ca: File | None
    tls_cert: File | None
    tls_key: File | None
    tls_server_name: str | None
    insecure: bool | None


@dataclass(frozen=True)
class Access:
    """Its files are read for each new connection, so that they can be replaced at any time."""

    token: str | None = field(default=None, repr=False)
    token_file: File | None = None
    tls: bool | None = None
    tls_ca: File | None = None
    tls_cert: File | None = None
    tls_key: File | None = None
    tls_server_name: str | None = None
    insecure: bool | None = None

    @classmethod
    def with_environment(cls, options: AccessOptions) -> Access:
        """The environment gives whatever `options` leave out."""
        given = cls(**options)
        token, token_file = given.token, given.token_file
        if token is None and token_file is None:
            token, token_file = os.environ.get("OPWIRE_TOKEN") or None, _variable("TOKEN_FILE")
        return cls(
            token,
            token_file,
            _switch("TLS") if given.tls is None else given.tls,
            given.tls_ca or _variable("TLS_CA"),
            given.tls_cert or _variable("TLS_CERT"),
            given.tls_key or _variable("TLS_KEY"),
            given.tls_server_name or _variable("TLS_SERVER_NAME"),
            _switch("INSECURE") if given.insecure is None else given.insecure,
        )

    @property
    def encrypted(self) -> bool:
        return any((self.tls, self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name))

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise invalid("a client certificate needs both tls_cert and tls_key")
        return grpc.ssl_channel_credentials(
            _read_pem(self.tls_ca, "tls_ca") or _read_system_authorities(),
            _read_pem(self.tls_key, "tls_key"),
            _read_pem(self.tls_cert, "tls_cert"),
        )

    def metadata(self, address: str, is_local: bool) -> tuple[tuple[str, str], ...]:
        token = self.token
        if self.token_file:
            if token is not None:
                raise invalid("give a token or a token file, not both")
            token = _read(self.token_file, "token").decode("utf-8-sig", "replace")
        if token is None:
            return ()
        token = token.strip() if isinstance(token, str) else ""
        if len(token) > _MAX_TOKEN_LENGTH or not re.fullmatch("[!-~]+", token):
            raise invalid(
                f"a token is one word of 1 to {_MAX_TOKEN_LENGTH} printable ASCII characters, "
                "and a client's token file holds nothing else"
            )
        if not (self.encrypted or is_local or self.insecure):
            raise invalid(
                f"the token would travel to {address} unencrypted; turn on TLS or, on a network "
                "that you trust, the option 'insecure'"
            )
        return (("authorization", f"Bearer {token}"),)

    def hint(self, failure: str) -> str:
        """The likely cause of gRPC's words for a connection that failed, if there is one."""
        failure = failure.lower()
        if self.encrypted and re.search("security handshaker|empty address list", failure):
            return "a PEM file is damaged, or tls_key is encrypted or not tls_cert's key"
        if "failed to connect" not in failure:
            return ""
        cut_off = re.search("closed|reset|broken pipe|end of tcp|alert", failure)
        if not self.encrypted:
            return "if the server uses TLS, turn it on here too" if cut_off else ""
        if re.search("wrong.version.number", failure):
            return "the server does not seem to use TLS"
        if re.search("hostname|peer name", failure):
            return "the server's certificate is for another name; see tls_server_name"
        if re.search("certificate.verify.failed", failure):
            return "the server's certificate has expired or is not trusted; see tls_ca"
        if cut_off:
            return "the server may not use TLS, or may want a client certificate that it trusts"
        return ""


def _variable(name: str) -> str | None:
    return os.environ.get(f"OPWIRE_CLIENT_{name}") or None


def _switch(name: str) -> bool:
    value = (_variable(name) or "0").strip().lower()
    if value not in ("1", "true", "yes", "0", "false", "no"):
        raise invalid(f"OPWIRE_CLIENT_{name} must be 1 or 0")
    return value in ("1", "true", "yes")


def _read(path: File, option: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        # Without the path, which may be a secret that was given to the wrong option.
        raise invalid(f"cannot read the {option} file: {error.strerror}") from None


def _read_system_authorities() -> bytes | None:
    """Without them, grpcio trusts a list of its own, which lacks an organisation's authorities."""
    paths = ssl.get_default_verify_paths()
    files = [Path(paths.cafile)] if paths.cafile else []
    if paths.capath:
        files += filter(Path.is_file, Path(paths.capath).glob("????????.[0-9]"))
    return b"\n".join(_read(file, "tls_ca") for file in files) or None


def _read_pem(path: File | None, option: str) -> bytes | None:
    if not path:
        return None
    text = _read(path, option)
    if (b"PRIVATE KEY-----" if option == "tls_key" else b"CERTIFICATE-----") not in text:
        raise invalid(f"{option}: {path} is not a PEM file of that kind")
    return text
