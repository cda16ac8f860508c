"""Open MPI speaks no PMI-1. Started without its own launcher, each process would run as rank 0 of 1, and succeed."""

from __future__ import annotations

NEEDS_MPIRUN = (
    "this program uses Open MPI, which only its own mpirun can start: each process would run alone, as rank 0 of 1. "
    "Use MPICH or Intel MPI; or run mpirun, on the hosts that `rdzv hostfile` lists, and a bare rdzv.join() "
    "adopts its ranks"
)

# Open MPI fails at its start when it is asked for a component that does not exist, and prints the name.
_NO_COMPONENT = "rdzv_needs_mpich"
REFUSE_TO_START = {
    "OMPI_MCA_pml": _NO_COMPONENT,
    "OMPI_MCA_ess_singleton_isolated": "1",  # else version 4 prints through a daemon, which at times loses the text
}


def has_refused(stderr: str) -> bool:
    """Processes that start together may also collide in `ompi_mpi_init`, before they look for the component."""
    return _NO_COMPONENT in stderr or "ompi_mpi_init:" in stderr
