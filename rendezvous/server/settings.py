"""What a server can be told."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ByteSize, ConfigDict, Field, SecretStr, field_validator

from rdzv.protocol.framing import GREETING_FRAME_BYTES
from rdzv.protocol.messages import DEFAULT_PORT, TOKEN_LENGTH_MAX
from rendezvous.core import Limits
from rendezvous.core.limits import GIB

_DEFAULTS = Limits()

Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0)]


class Settings(BaseModel):
    """Each field is also a flag of `rdzv-server` and an `RDZV_SERVER_*` variable. Sizes may read `16MiB`."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, hide_input_in_errors=True)

    host: str = Field(
        default="127.0.0.1", min_length=1, description="Address to listen on; :: is all of IPv4 and IPv6."
    )
    port: int = Field(default=DEFAULT_PORT, ge=0, le=65535, description="Port to listen on; 0 picks a free one.")
    tcpstore_port: int | None = Field(
        default=None,
        ge=0,
        le=65535,
        description="Port for stock PyTorch TCPStore clients, who need no token.  [default: off]",
    )
    token: SecretStr | None = Field(default=None, description="The secret that clients must give.")
    insecure: bool = Field(
        default=False, description="Listen beyond loopback without a token, or with a TCPStore port."
    )
    backlog: Count | None = Field(
        default=None, le=2**31 - 1, description="Length of the accept queue.  [default: the system's maximum]"
    )

    max_key_bytes: Size = Field(default=ByteSize(_DEFAULTS.max_key_bytes), description="Largest key.")
    max_value_bytes: Size = Field(default=ByteSize(_DEFAULTS.max_value_bytes), description="Largest value.")
    max_frame_bytes: ByteSize = Field(
        default=ByteSize(_DEFAULTS.max_frame_bytes),
        ge=GREETING_FRAME_BYTES,
        le=2 * GIB,
        description="Largest request or reply.",
    )
    max_request_keys: Count = Field(default=_DEFAULTS.max_request_keys, description="Most keys in one request.")
    max_job_members: Count = Field(default=_DEFAULTS.max_job_members, description="Largest size of a job.")
    max_job_bytes: Size = Field(default=ByteSize(_DEFAULTS.max_job_bytes), description="Most memory for one job.")
    max_total_bytes: Size = Field(default=ByteSize(_DEFAULTS.max_total_bytes), description="Most memory for all jobs.")
    max_sessions: Count = Field(default=_DEFAULTS.max_sessions, description="Most sessions, connected or not.")
    idle_job_seconds: Seconds = Field(
        default=_DEFAULTS.idle_job_seconds, description="How long a job with no session is kept."
    )
    greeting_seconds: Seconds = Field(
        default=_DEFAULTS.greeting_seconds, description="How long a new connection has to greet."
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
        return token

    def limits(self, descriptors: int) -> Limits:
        return Limits(descriptors=descriptors, **self.model_dump(include=set(Limits.__dataclass_fields__)))
