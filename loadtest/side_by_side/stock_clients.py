"""`python -m loadtest.side_by_side.stock_clients PORT HOSTS`: torchrun's recipe, with PyTorch's own client.

That client blocks, so each host is a thread. It prints the seconds and the CPU time.
"""

from __future__ import annotations

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from loadtest.run import prepare_for
from loadtest.side_by_side.stock_scripts import SLOTS

_SWITCH_SECONDS = 0.5  # At the default, thousands of threads spend their time in asking for the GIL.


def _start(port: int, hosts: int, host: int, gate: threading.Event) -> None:
    gate.wait()
    store: Any = dist.TCPStore("127.0.0.1", port)  # type: ignore[attr-defined]
    store.set(f"role_info/{host}", json.dumps({"role": "default", "rank": host, "local_world_size": SLOTS}))
    if host == 0:
        roles = store.multi_get([f"role_info/{each}" for each in range(hosts)])
        ranks = [json.dumps([json.loads(role)["rank"] * SLOTS, hosts * SLOTS] * 2) for role in roles]
        store.multi_set([f"assigned_ranks/{each}" for each in range(hosts)], ranks)
    assert json.loads(store.get(f"assigned_ranks/{host}"))[0] == host * SLOTS
    if store.add("num_members", 1) == hosts:
        store.set("last_member", "done")
    store.wait(["last_member"])


def main(port: int, hosts: int) -> None:
    prepare_for(hosts)
    gate = threading.Event()
    with ThreadPoolExecutor(hosts) as threads:
        starts = [threads.submit(_start, port, hosts, host, gate) for host in range(hosts)]
        sys.setswitchinterval(_SWITCH_SECONDS)
        began, cpu = time.perf_counter(), time.process_time()
        gate.set()
        for each in starts:
            each.result()
        sys.stdout.write(f"{time.perf_counter() - began} {time.process_time() - cpu}\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
