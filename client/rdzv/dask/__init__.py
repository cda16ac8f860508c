"""Gangs on a Dask cluster, and two ways to feed them: local partitions and bounded read-ahead. See docs/dask.md."""

from rdzv.handoff.checks import needs

with needs("Dask", "dask"):
    import distributed  # noqa: F401

from rdzv.dask.gang import run_gang
from rdzv.dask.local import local_partitions
from rdzv.dask.window import read_ahead

__all__ = ["local_partitions", "read_ahead", "run_gang"]
