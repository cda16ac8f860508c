"""MPI without mpirun, for MPICH and its relatives such as Intel MPI."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import rdzv
from rdzv.handoff.checks import check_group, check_rank, needs, not_installed
from rdzv.handoff.helpers import start_helper
from rdzv.handoff.lifetime import FAILURE_GRACE, exit_on_failure, tear_down_at_close
from rdzv.handoff.open_mpi import NEEDS_MPIRUN
from rdzv.session.arguments import Duration, seconds

with needs("mpi4py", "mpi"):
    import mpi4py

__all__ = ["init"]

_groups: list[rdzv.Group] = []  # the one that this process's MPI belongs to


def init(group: rdzv.Group, *, timeout: Duration | None = None, failure_grace: Duration = FAILURE_GRACE) -> Any:
    """Start MPI with the group's ranks, and return mpi4py's `COMM_WORLD`. Every member must call it.

    MPI is finalized when the group closes. It cannot outlive a peer, so `failure_grace` seconds after the group has
    failed, a process that is still running is ended. Under mpirun or `rdzv run --mpi`, that launcher's MPI is used.
    """
    check_group(group)
    grace = seconds("failure_grace", failure_grace)
    mpi = _load()
    if _groups and _groups[0] is not group:
        raise RuntimeError("MPI starts only once in a process: to go on after a failure, use rdzv run --mpi")
    if mpi.Is_finalized():
        raise RuntimeError("MPI was finalized, and starts only once in a process")
    if _groups:
        return mpi.COMM_WORLD

    launched = _has_launcher(mpi, group)
    group.barrier("mpi-init", timeout=timeout)
    _groups.append(group)
    exit_on_failure(group, "MPI", grace)
    if not mpi.Is_initialized():
        with nullcontext() if launched else _bridge_for(group):
            _initialize(mpi)
    check_rank("MPI", mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size(), group)
    tear_down_at_close(group, "mpi-finalize", partial(_finalize, mpi))
    return mpi.COMM_WORLD


def _load() -> Any:
    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        finding = f"mpi4py could load none ({str(error).splitlines()[0]})"
        raise not_installed("an MPI library", "mpi", finding) from error
    return MPI


def _has_launcher(mpi: Any, group: rdzv.Group) -> bool:
    """Whether a launcher already serves this MPI. Raises if the process would run alone, as rank 0 of 1."""
    if mpi.get_vendor()[0] == "Open MPI":
        if group.size > 1 and not os.environ.keys() & {"OMPI_COMM_WORLD_RANK", "PMIX_RANK"}:
            raise RuntimeError(NEEDS_MPIRUN)
        return True
    if mpi.Is_initialized() and mpi.COMM_WORLD.Get_size() == 1 < group.size:
        raise RuntimeError(
            "MPI has already started, with this process alone: importing mpi4py.MPI does that, so import it "
            "after rdzv.handoff.mpi.init(group), or set mpi4py.rc.initialize = False first"
        )
    return bool(os.environ.keys() & {"PMI_FD", "PMI_PORT"})


@contextmanager
def _bridge_for(group: rdzv.Group) -> Iterator[None]:
    """Start a PMI bridge. Its variables are set only while MPI starts, so that no child process inherits them."""
    _, mpi_end = start_helper("rdzv.handoff.pmi_bridge", group, group.rank, os.getpid())
    variables = {"PMI_FD": str(mpi_end.detach()), "PMI_RANK": str(group.rank), "PMI_SIZE": str(group.size)}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def _initialize(mpi: Any) -> None:
    """Uses ctypes, since mpi4py would hold the GIL until the last rank arrives, which would stop the heartbeats."""
    level = getattr(mpi, f"THREAD_{mpi4py.rc.thread_level.upper()}") if mpi4py.rc.threads else mpi.THREAD_SINGLE
    if code := ctypes.CDLL(mpi.__file__).MPI_Init_thread(None, None, level, ctypes.byref(ctypes.c_int())):
        raise RuntimeError(f"MPI_Init_thread failed with code {code}")
    if mpi4py.rc.errors == "exception":  # as after mpi4py's own start
        for communicator in (mpi.COMM_SELF, mpi.COMM_WORLD):
            communicator.Set_errhandler(mpi.ERRORS_RETURN)


def _finalize(mpi: Any) -> None:
    if not mpi.Is_finalized() and (code := ctypes.CDLL(mpi.__file__).MPI_Finalize()):
        raise RuntimeError(f"MPI_Finalize failed with code {code}")
