"""An agent's request for a planned stop, in which the workers that call `should_stop` agree on a step."""

from __future__ import annotations

from contextlib import suppress

import rdzv
import rdzv.aio
from rdzv.protocol.errors import FailureKind


async def plan_stop(group: rdzv.aio.Group, kind: FailureKind, reason: str, timeout: float) -> bool:
    """Returns whether the workers are asked. If not, the generation ends at once, unless the server is away."""
    with suppress(rdzv.Error):
        return await group._link.call(group._operations.plan_stop(kind, reason), timeout)
    return False
