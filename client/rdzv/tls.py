"""TLS settings, and the contexts that are made from them. `ssl` is slow, so it is imported on demand."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from rdzv.protocol.endpoints import parse_endpoints

if TYPE_CHECKING:
    import ssl

File = str | os.PathLike[str]

VARIABLES = ("RDZV_TLS", "RDZV_TLS_CA", "RDZV_TLS_CERT", "RDZV_TLS_KEY", "RDZV_TLS_SERVER_NAME")
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Tls(NamedTuple):
    """How a client checks its server, and how it proves who it is. The files are PEM."""

    ca: File | None = None  # who has signed the server's certificate; by default, those that the system trusts
    cert: File | None = None
    key: File | None = None  # by default, it is in `cert`
    server_name: str | None = None  # what the server's certificate must name; by default, the endpoint's host


TlsArgument = Tls | File | bool | None


def read_tls(given: TlsArgument) -> Tls | None:
    """The settings with absolute paths, or None for no TLS. An unusable file raises here, not at connect time."""
    if given is None:
        given = _from_environment()
    if isinstance(given, bool):
        return Tls() if given else None
    if isinstance(given, (str, os.PathLike)):
        given = Tls(given)
    if not isinstance(given, Tls):
        raise TypeError(f"tls must be True, False, the path of a CA file or an rdzv.Tls, not {type(given).__name__}")
    ca, cert, key = (None if file is None else os.path.abspath(os.path.expanduser(file)) for file in given[:3])
    settings = Tls(ca, cert, key, given.server_name and _host_name(given.server_name))
    client_context(settings)
    return settings


def chosen_tls(given: Tls | None) -> Tls | None:
    """What a command's flags give, with the rest from the variables."""
    if given is None:
        return read_tls(None)
    variables = (os.environ.get(name, "").strip() or None for name in VARIABLES[1:])
    return read_tls(Tls._make(flag or variable for flag, variable in zip(given, variables, strict=True)))


def tls_variables(settings: Tls | None) -> dict[str, str]:
    values = () if settings is None else ("1", *settings)
    return {name: os.fspath(value) for name, value in zip(VARIABLES, values, strict=False) if value}


def client_context(settings: Tls) -> ssl.SSLContext:
    """Cached until one of the files changes, so that a renewed certificate is used."""
    texts = tuple(None if each is None else os.fspath(each) for each in settings)
    return _cached_context(texts, tuple(map(_modified_at, filter(None, settings[:3]))))


def new_context(settings: Tls, *, for_server: bool = False) -> ssl.SSLContext:
    """For a server, `ca` is who must have signed the clients' certificates. Raises `ValueError`."""
    import ssl

    ca, cert, key, _ = settings
    if key is not None and cert is None:
        raise ValueError(f"the TLS key {key} needs its certificate too")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if for_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    if for_server:
        context.num_tickets = 0
    for file in filter(None, (ca, cert, key)):
        try:
            open(file, "rb").close()
        except OSError as error:
            raise ValueError(f"cannot read the TLS file {file}: {error.strerror}") from None

    def refuse_password() -> NoReturn:
        raise ValueError(f"the TLS key {key or cert} is encrypted: give one with no password")

    try:
        if ca is not None:
            context.load_verify_locations(ca)
            context.verify_mode = ssl.CERT_REQUIRED
        elif not for_server:
            context.load_default_certs()
    except ssl.SSLError:
        raise ValueError(f"the TLS CA file {ca} holds no certificate in PEM") from None
    try:
        if cert is not None:
            context.load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason == "KEY_VALUES_MISMATCH":
            raise ValueError(f"the TLS key {key or cert} is not that of the certificate {cert}") from None
        raise ValueError(f"{cert} must hold a TLS certificate in PEM, and {key or 'also'} its key") from None
    return context


@lru_cache(maxsize=8)
def _cached_context(settings: tuple[str | None, ...], versions: tuple[int, ...]) -> ssl.SSLContext:
    return new_context(Tls(*settings))


def _host_name(text: str) -> str:
    try:
        (endpoint,) = parse_endpoints(text)
    except (ValueError, TypeError):
        raise ValueError(f"the TLS server_name must be a host name or an address, not {text!r}") from None
    return endpoint.host


def _modified_at(file: File) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return -1


def _from_environment() -> Tls | bool:
    switch, *others = (os.environ.get(name, "").strip() or None for name in VARIABLES)
    if switch is not None and switch.lower() not in _SWITCH:
        raise ValueError(f"RDZV_TLS must be 1 or 0, not {switch!r}; a CA file goes in RDZV_TLS_CA")
    return Tls(*others) if (any(others) if switch is None else _SWITCH[switch.lower()]) else False
