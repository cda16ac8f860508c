"""An agent's exit barrier, which waits for live peers without limit, but for a server only so long."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

import rdzv

_PROBE_SECONDS = 5.0


def pass_exit_barrier(group: rdzv.Group, server_timeout: float, say: Callable[[str], object]) -> None:
    """Raises `Unavailable` once no server has answered for `server_timeout`. The caller must then leave the group."""
    closing: Future[None] = Future()

    def close() -> None:
        try:
            group.close()
        except Exception as error:
            closing.set_exception(error)
        else:
            closing.set_result(None)

    threading.Thread(target=close, name="rdzv-exit-barrier", daemon=True).start()
    interval = min(_PROBE_SECONDS, server_timeout)
    while not wait([closing], interval).done:
        give_up_at = time.monotonic() + server_timeout
        if _outage(group, interval) is None or closing.done():
            continue
        say(f"the workers here have succeeded, but no server answers: waiting up to {server_timeout:g} s for one")
        outage = _outage(group, max(give_up_at - time.monotonic(), 0))
        if outage is not None and not closing.done():
            fact = f"no rdzv server answered for {server_timeout:g} s in the exit barrier"
            raise rdzv.Unavailable(f"{fact} (--rdzv-conf finish_timeout)", outage.outage) from outage
    closing.result()


def _outage(group: rdzv.Group, timeout: float) -> rdzv.Unavailable | None:
    """Asks the server something that it answers at once."""
    try:
        group.store.check("any key", timeout=timeout)
    except rdzv.Unavailable as error:
        return error
    except rdzv.Error:  # the generation has ended, which ends the barrier too
        pass
    return None
