"""A oneCCL allreduce on CPUs:  rdzv run --nproc-per-node 2 -- examples/oneccl_allreduce.py"""

import numpy as np

import rdzv
from rdzv.handoff import oneccl

with rdzv.join() as group, oneccl.communicator(group) as ccl:
    gradient = np.full(3, ccl.rank + 1, np.float32)
    print(f"rank {ccl.rank} of {ccl.size}: the sum is {ccl.all_reduce(gradient).tolist()}")
