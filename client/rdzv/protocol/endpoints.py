"""Parses endpoints, in the forms that people type."""

from __future__ import annotations

import re
from typing import NamedTuple

from rdzv.protocol.messages import DEFAULT_PORT

_SCHEMES = ("tcp", "rdzv")
_LABEL = r"[\w-]{1,63}"
_HOST_NAME = re.compile(rf"{_LABEL}(\.{_LABEL})*\.?")
_BRACKETED = re.compile(r"\[\s*([^\]]*?)\s*\]\s*(?::(.*))?")


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(address: str | None) -> bool:
    """Judged from the text alone, with no DNS look-up."""
    return address is not None and (address.startswith(("127.", "::ffff:127.")) or address in ("::1", "localhost"))


def parse_endpoints(text: str) -> list[Endpoint]:
    """Read a comma-separated list. A scheme, spaces and a trailing slash are allowed; the port is optional."""
    if not isinstance(text, str):
        raise TypeError(f"endpoint must be a string such as 'host:{DEFAULT_PORT}', not {type(text).__name__}")
    try:
        endpoints = [_parse_endpoint(part.strip()) for part in text.split(",") if part.strip()]
        if not endpoints:
            raise ValueError("it is empty")
    except ValueError as problem:
        raise ValueError(f"endpoint {text!r} is not host:port or [v6]:port: {problem}") from None
    return endpoints


def parse_host(text: str, what: str) -> str:
    """A host's name or address, alone."""
    host = text.strip()
    if bracketed := _BRACKETED.fullmatch(host):
        host = host if bracketed[2] is not None else bracketed[1]
    if _HOST_NAME.fullmatch(host) or (host.count(":") > 1 and re.fullmatch(r"[0-9a-fA-F:.]+(%\S+)?", host)):
        return host
    raise ValueError(f"{what} must be a host's name or address alone, with no port or prefix, not {text!r}")


def _parse_endpoint(text: str) -> Endpoint:
    scheme, separator, rest = text.partition("://")
    if separator:
        if scheme.strip().lower() not in _SCHEMES:
            raise ValueError(f"use tcp://, rdzv:// or no prefix in place of {scheme}://")
        text = rest
    text = text.rstrip("/ \t").strip()
    if "/" in text:
        raise ValueError("drop the path, and pass the job's name as the job")
    if bracketed := _BRACKETED.fullmatch(text):
        return Endpoint(_ipv6(bracketed[1]), _port(bracketed[2]))
    if text.count(":") > 1:
        return Endpoint(_ipv6(text), DEFAULT_PORT)
    host, colon, port = text.partition(":")
    host = host.strip()
    if not _HOST_NAME.fullmatch(host):
        raise ValueError(f"{host!r} is not a host name" if host else "the host is missing")
    if host.isdigit():
        raise ValueError(f"the host is missing; for this machine write 127.0.0.1:{host}")
    return Endpoint(host, _port(port if colon else None))


def _ipv6(text: str) -> str:
    import ipaddress  # slow to import and seldom needed

    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        raise ValueError(f"{text!r} is not an IPv6 address; with a port, write [address]:port") from None
    return text


def _port(text: str | None) -> int:
    if text is None:
        return DEFAULT_PORT
    text = text.strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and 1 <= int(text) <= 65535):
        raise ValueError(f"the port must be a number from 1 to 65535, not {text!r}")
    return int(text)
