"""An NCCL allreduce with CuPy and no PyTorch:  rdzv run --nproc-per-node gpu -- examples/nccl_allreduce.py"""

import cupy
from nccl.core import SUM

import rdzv
from rdzv.handoff import nccl

with rdzv.join() as group, nccl.communicator(group) as communicator, cupy.cuda.Device(communicator.device.device_id):
    values = cupy.full(3, group.rank + 1, cupy.float32)
    communicator.allreduce(values, values, SUM)
    print(f"rank {group.rank} of {group.size}: the sum is {values.tolist()}")
