"""Outside programs and libraries, which a user's machine may lack."""

import os
import shutil
import subprocess

import pytest

from tests.support.processes import ROOT, python

MPI_WORKER = python("""
    import os, rdzv
    from rdzv.handoff import mpi
    with rdzv.join() as group:
        total = mpi.init(group).allreduce(group.rank + 1)
        os.write(1, f"rank {group.rank} of {group.size}: the sum is {total}\\n".encode())
""")


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"not installed: {', '.join(missing)}")


def compiled(compiler, folder):
    need(compiler)
    subprocess.run([compiler, ROOT / "examples/mpi_allreduce.c", "-o", folder / "allreduce"], check=True)
    return folder / "allreduce"


def members(processes, count, source, **options):
    """Processes by rank. `source` runs with `group` in its scope, inside the `with`."""
    script = python(f"""
        import os, sys, textwrap, rdzv
        rank = int(sys.argv[1])
        with rdzv.join("job", size={count}, rank=rank, name=f"m{{rank}}") as group:
            exec(textwrap.dedent({source!r}))
    """)
    return [processes.start(*script, rank, **options) for rank in range(count)]


def import_error(processes, module, absent):
    child = processes.python(f"import sys; sys.modules[{absent!r}] = None; import {module}")
    assert child.wait() == 1
    return child.stderr.splitlines()[-1]


def need_gpus():
    """Returns how many there are, for PyTorch."""
    import torch

    return torch.cuda.device_count() or pytest.skip("it needs a GPU, and a PyTorch that was built for it")


def need_stand_in():
    if "stand-in" not in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("it needs the stand-in for CUDA: see make test-nccl")
