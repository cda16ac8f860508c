"""`jax.distributed`, from a group."""

from __future__ import annotations

import os
from typing import Any

import rdzv
from rdzv.handoff.checks import check_group, check_rank, needs, was_given_one_gpu
from rdzv.handoff.lifetime import FAILURE_GRACE, exit_on_failure, tear_down_at_close, time_limit, whole_seconds
from rdzv.host import free_port
from rdzv.protocol.endpoints import Endpoint, is_loopback
from rdzv.session.arguments import Duration, seconds

with needs("JAX", "jax"):
    import jax

__all__ = ["initialize"]

_started: list[rdzv.Group] = []


def initialize(
    group: rdzv.Group, *, timeout: Duration | None = None, failure_grace: Duration = FAILURE_GRACE, **options: Any
) -> None:
    """Make the members JAX's processes. Every member must call it, before any computation.

    JAX is shut down when the group closes. It cannot outlive a peer, so `failure_grace` seconds after the group has
    failed, a process that is still running is ended. `options` go to `jax.distributed.initialize`.
    """
    check_group(group)
    limit, grace = time_limit(group, timeout), seconds("failure_grace", failure_grace)
    if _started or jax.distributed.is_initialized():
        raise RuntimeError("JAX starts only once in a process: to go on after a failure, use rdzv run")
    # Not `master_port`, which was free only at the join, and which another library may have taken.
    port = group.broadcast(free_port() if group.rank == 0 else None, timeout=limit)
    coordinator = str(Endpoint(group.master_addr, port))
    defaults = {
        "coordinator_bind_address": coordinator if is_loopback(group.master_addr) else None,
        "local_device_ids": _own_devices(group),
        "initialization_timeout": whole_seconds(limit),
        "cluster_detection_method": "deactivate",
    }
    if "JAX_ENABLE_PREEMPTION_SERVICE" not in os.environ:  # It would swallow the SIGTERM that stops a worker.
        jax.config.update("jax_enable_preemption_service", False)
    exit_on_failure(group, "JAX", grace)
    jax.distributed.initialize(coordinator, group.size, group.rank, **defaults | options)
    _started.append(group)
    check_rank("JAX", jax.process_index(), jax.process_count(), group)
    tear_down_at_close(group, "jax-shutdown", jax.distributed.shutdown)


def _own_devices(group: rdzv.Group) -> list[int] | None:
    """Members that share a host take one GPU each, unless they were given theirs. One alone takes all."""
    was_given = "JAX_LOCAL_DEVICE_IDS" in os.environ or was_given_one_gpu()
    return None if group.local_size == 1 or was_given else [group.local_rank]
