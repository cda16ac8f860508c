"""A JAX sum over the devices of all processes:  rdzv run --nproc-per-node 2 -- examples/jax_psum.py"""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import rdzv
from rdzv.handoff.jax import initialize

with rdzv.join() as group:
    initialize(group)
    by_device = NamedSharding(Mesh(jax.devices(), "devices"), PartitionSpec("devices"))
    spread = jax.make_array_from_process_local_data(by_device, np.full(jax.local_device_count(), group.rank + 1))
    print(f"process {jax.process_index()} of {jax.process_count()}: the sum is {jax.jit(jax.numpy.sum)(spread)}")
