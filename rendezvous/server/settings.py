"""What a server can be told."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.framing import GREETING_FRAME_BYTES
from rdzv.protocol.messages import DEFAULT_PORT, TOKEN_LENGTH_MAX
from rdzv.protocol.tokens import is_job_token
from rdzv.session.arguments import parse_seconds, unquoted
from rendezvous.core.base.limits import GIB, Limits

_DEFAULTS = Limits()
_THOUSANDS = re.compile(r"[0-9]{1,3}(?:[,_][0-9]{3})+")


def _whole_number(given: Any) -> Any:
    return re.sub("[,_]", "", given) if isinstance(given, str) and _THOUSANDS.fullmatch(given.strip()) else given


def _size(given: Any) -> Any:
    """pydantic would read `1,5GiB` as one byte, and does not know Kubernetes' `512Mi`."""
    if not isinstance(given, str):
        return given
    parts = re.fullmatch(r"([0-9]*\.?[0-9]+) *([kmgtp]i?)?b?", _whole_number(unquoted(given)).lower())
    if parts is None:
        raise ValueError(f"{given!r} is no size, such as 1000000, 16MiB, 512Mi or 1.5GB")
    return f"{parts[1]}{parts[2] or ''}b"


def _path_as_typed(path: Any) -> Any:
    if isinstance(path, str) and not path.strip():
        raise ValueError("the path is empty")
    return os.path.expanduser(path.strip()) if isinstance(path, str) else path


TypedPath = Annotated[Path | None, BeforeValidator(_path_as_typed)]
_AS_TIME = BeforeValidator(lambda given: parse_seconds(given) if isinstance(given, str) else given)

Size = Annotated[ByteSize, Field(gt=0), BeforeValidator(_size)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole_number)]
Seconds = Annotated[float, Field(gt=0), _AS_TIME]

_ETCD_PORT = 2379
# An eighth of etcd's default quota. etcd may hold two snapshots of the state, and a log that grows meanwhile.
_ETCD_TOTAL_BYTES = 2 * GIB // 8
_NEEDS = {
    "tls_key": "tls_cert",
    "tls_client_ca": "tls_cert",
    **dict.fromkeys(("etcd_prefix", "etcd_lease_seconds", "etcd_keep_history", "etcd_ca", "etcd_cert"), "etcd"),
    "etcd_key": "etcd_cert",
    "etcd_user": "etcd",
    "etcd_password_file": "etcd_user",
}


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")


class Settings(BaseModel):
    """Each field but a secret is a flag of `rdzv-server` and an `RDZV_SERVER_*` variable. Sizes may read `16MiB`."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True)

    host: str = Field(
        default="127.0.0.1", min_length=1, description="Address to listen on; :: is all of IPv4 and IPv6."
    )
    port: int = Field(default=DEFAULT_PORT, ge=0, le=65535, description="Port to listen on; 0 picks a free one.")
    http_port: int | None = Field(
        default=None, ge=0, le=65535, description="Port for probes, metrics, the API and the page.  [default: off]"
    )
    tcpstore_port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description="Port for stock PyTorch TCPStore clients, who have no token.  [default: off]",
    )
    token: SecretStr | None = Field(default=None, description="The secret that clients must prove.")
    insecure: bool = Field(
        default=False, description="Ask for no token unless one is given, and open the TCPStore port to all."
    )
    backlog: Count | None = Field(
        default=None, le=2**31 - 1, description="Length of the accept queue.  [default: the system's maximum]"
    )

    tls_cert: TypedPath = Field(default=None, description="Serve TLS with this certificate chain, in PEM.")
    tls_key: TypedPath = Field(default=None, description="Its private key.  [default: in --tls-cert]")
    tls_client_ca: TypedPath = Field(default=None, description="Demand client certificates that these CAs signed.")

    state_dir: TypedPath = Field(default=None, description="Keep the state in this folder, to survive a restart.")
    etcd: str | None = Field(default=None, description="Keep the state in etcd, and elect one active server there.")
    etcd_prefix: str = Field(default="/rdzv", min_length=1, description="Servers with one prefix are one service.")
    etcd_lease_seconds: Annotated[int, _AS_TIME] = Field(
        default=3, ge=2, le=3600, description="A standby takes over when the active server is silent this long."
    )
    etcd_keep_history: bool = Field(default=False, description="Leave the compaction of etcd's revisions to others.")
    etcd_ca: TypedPath = Field(default=None, description="The CAs of etcd's certificates.  [default: the system's]")
    etcd_cert: TypedPath = Field(default=None, description="A client certificate for etcd.")
    etcd_key: TypedPath = Field(default=None, description="Its private key.  [default: in --etcd-cert]")
    etcd_user: str | None = Field(default=None, min_length=1, description="Log in to etcd as this user.")
    etcd_password: SecretStr | None = Field(default=None, description="Its password, unless there is a file.")
    etcd_password_file: TypedPath = Field(
        default=None, description="File with its password.  [default: RDZV_SERVER_ETCD_PASSWORD]"
    )

    max_key_bytes: Size = Field(default=ByteSize(_DEFAULTS.max_key_bytes), description="Largest key.")
    max_value_bytes: Size = Field(default=ByteSize(_DEFAULTS.max_value_bytes), description="Largest value.")
    max_frame_bytes: Annotated[ByteSize, BeforeValidator(_size)] = Field(
        default=ByteSize(_DEFAULTS.max_frame_bytes),
        ge=GREETING_FRAME_BYTES,
        le=2 * GIB,
        description="Largest request or reply.",
    )
    max_request_keys: Count = Field(default=_DEFAULTS.max_request_keys, description="Most keys in one request.")
    max_job_members: Count = Field(default=_DEFAULTS.max_job_members, description="Largest size of a job.")
    max_job_workers: Count = Field(default=_DEFAULTS.max_job_workers, description="Most slots of a job's members.")
    max_job_bytes: Size = Field(default=ByteSize(_DEFAULTS.max_job_bytes), description="Most memory for one job.")
    max_total_bytes: Size = Field(
        default=ByteSize(_DEFAULTS.max_total_bytes),
        description="Most memory for all jobs. With --etcd the default is 256MiB.",
    )
    max_sessions: Count = Field(default=_DEFAULTS.max_sessions, description="Most sessions, connected or not.")
    max_job_sessions: Count = Field(default=_DEFAULTS.max_job_sessions, description="Most sessions of one job.")
    max_job_unsent_bytes: Size = Field(
        default=ByteSize(_DEFAULTS.max_job_unsent_bytes), description="Most memory for one job's outgoing replies."
    )
    idle_job_seconds: Seconds = Field(
        default=_DEFAULTS.idle_job_seconds, description="How long a job with no session is kept."
    )
    record_seconds: Annotated[float, _AS_TIME] = Field(
        default=_DEFAULTS.record_seconds, ge=0, description="How long the record of a job outlives it."
    )
    max_record_bytes: Size = Field(
        default=ByteSize(_DEFAULTS.max_record_bytes),
        description="Most memory for all jobs' records. With --etcd the default is 32MiB.",
    )
    greeting_seconds: Seconds = Field(
        default=_DEFAULTS.greeting_seconds, description="How long a new connection has to greet."
    )
    stall_seconds: Seconds = Field(
        default=_DEFAULTS.stall_seconds, description="How long a client may take none of its replies."
    )

    @field_validator("host")
    @classmethod
    def _without_brackets(cls, host: str) -> str:
        return host[1:-1] if host.startswith("[") and host.endswith("]") else host

    @field_validator("token", mode="before")
    @classmethod
    def _usable_token(cls, token: Any) -> Any:
        if isinstance(token, str):
            token = token.strip()
            if not 0 < len(token) <= TOKEN_LENGTH_MAX:
                raise ValueError(f"a token has 1 to {TOKEN_LENGTH_MAX} characters, not {len(token)}")
            if is_job_token(token):
                raise ValueError("that is a job's token, and a server needs a secret of its own")
        return token

    @field_validator("etcd")
    @classmethod
    def _etcd_urls(cls, text: str | None) -> str | None:
        return None if text is None else ",".join(_etcd_url(url) for url in text.replace(",", " ").split() or [""])

    @field_validator("etcd_user")
    @classmethod
    def _name_alone(cls, user: str | None) -> str | None:
        if user is not None and ":" in user:  # etcdctl takes USER:PASSWORD, and the user's name appears in messages
            raise ValueError("give the name alone, with no colon: the password goes in --etcd-password-file")
        return user

    @field_validator("etcd_password", mode="before")
    @classmethod
    def _with_its_spaces(cls, password: Any) -> Any:
        return SecretStr(password.strip("\r\n")) if isinstance(password, str) else password

    @field_validator("etcd_prefix")
    @classmethod
    def _without_last_slash(cls, prefix: str) -> str:
        return prefix.rstrip("/")

    @model_validator(mode="before")
    @classmethod
    def _within_etcds_quota(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("etcd") is not None:
            return {"max_total_bytes": _ETCD_TOTAL_BYTES, "max_record_bytes": _ETCD_TOTAL_BYTES // 8} | given
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Settings:
        if self.state_dir is not None and self.etcd is not None:
            raise ValueError("--state-dir and --etcd are two places for one state: choose one")
        for setting, needed in _NEEDS.items():
            if getattr(self, setting) != Settings.model_fields[setting].default and getattr(self, needed) is None:
                raise ValueError(f"{flag_of(setting)} needs {flag_of(needed)}")
        if self.etcd_password and self.etcd_user is None:
            raise ValueError("a password for etcd (RDZV_SERVER_ETCD_PASSWORD) needs --etcd-user")
        if self.etcd_user is not None and not (self.etcd_password or self.etcd_password_file):
            raise ValueError("--etcd-user needs a password: give --etcd-password-file, or RDZV_SERVER_ETCD_PASSWORD")
        if (self.etcd_ca or self.etcd_cert) and "http://" in (self.etcd or ""):
            raise ValueError("with --etcd-ca or --etcd-cert, each URL of --etcd must start with https://")
        return self

    def limits(self, descriptors: int) -> Limits:
        return Limits(descriptors=descriptors, **self.model_dump(include=set(Limits.__dataclass_fields__)))


def _etcd_url(text: str) -> str:
    if "@" in text:
        raise ValueError("a URL must hold no user or password: use --etcd-user and --etcd-password-file")
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and not url.path.strip("/"):
            return f"{url.scheme}://{Endpoint(url.hostname, url.port or _ETCD_PORT)}"
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not http://HOST:PORT or https://HOST:PORT")
