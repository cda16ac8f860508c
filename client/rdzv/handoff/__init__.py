"""From a group to a backend's communicator. Each backend is one module, imported on demand.

`handoff/checks.py` holds what each hand-off verifies, and a library is tied to its generation in one of three ways.
`handoff/helpers.py` makes its calls on a thread that the caller can leave behind. `handoff/lifetime.py` ends the
process, also for a thread that no abort has freed, or tears the library down just before the exit barrier.
`handoff/peer_sockets.py` finds and resets its connections, for XGBoost.

PyTorch gets its own store client, on a relay in a child process (`handoff/relay/`, which agents use too). A thread
would not do: PyTorch makes some store calls with the GIL held, and NCCL's monitor must work while another thread holds
it. `handoff/torch/backends.py` finds the process groups by that relay's address, and judges each backend by what it can
do, since their names change between releases. `interrupt.py` aborts each on a thread of its own, as one abort can wait
for another.

MPI speaks PMI-1 on a socket pair, and a *bridge* carries each line to the core as the native operation `pmi`. So MPI
needs no port of its own, and has the session's token and its retries. An agent runs a bridge for each worker.
`mpi.init` starts one in a process of its own, since MPI also speaks while it holds the GIL, and after Python's threads
have ended.
"""
