"""Works out why a worker failed or what it waits for, and reports that to the server.

Hangs
-----
    worker                  agent                         server
    the probe's thread ──▶  monitor ── progress ────────▶ HangWatch: has anything moved?
    4 glances a second      2 polls a second                 │ no, and ranks wait or none works
    a look, when asked ◀──          ◀─ inspect ──────────────┘
                                    ── report ──────────▶ diagnose: who waits for whom?

- A glance and a look. The recorders' counters take about 0.1 ms to read, and tell of moves. Their entries take about
  0.1 s with the GIL held, and only they have a group's name and a collective's number. gloo records no `send` or
  `recv`, so those are counted from the group's sequence number, and recognised from the stack.
- Sequence numbers come first. NCCL's recorders disagree on what is finished: some entries are never retired, and sends
  share counters with collectives. But no GPU finishes a collective that another rank has not begun, and every backend
  counts those. So ranks are compared by these numbers, and entries only say what a wait is for.
- A wait for the GPU comes at some later line than its collective. The probe finds it from the function that a thread
  stands in. It counts as a wait for others only with an unfinished entry, or if some rank has begun less.
- CUDA is left alone. Reading NCCL's entries queries CUDA's events, which would spoil a graph capture. The probe wraps
  the start and the end of a capture, and reads none in between. It also counts the collectives of each replay, which no
  recorder sees. On ROCm, any dump asks RCCL about each communicator and can hang, so it takes none.
- Files, not a socket. A sidecar shares only a volume with its workers, and a host may have hundreds of loader and
  compiler processes, each of which would cost the agent a descriptor.
- A held GIL. The probe's thread then cannot run. It owns a FIFO with `O_ASYNC`, so a write makes the kernel signal that
  one thread, and faulthandler dumps all stacks without the GIL. This works across containers, interrupts none of the
  program's system calls, and cannot reach a process that has not registered for it. A dump can crash a process whose
  frames are moving. So it needs a second of silence in which no thread has run, or one has run alone while the probe's
  waited for the GIL.
- Only beginnings are moves. A collective that fails, or a `destroy_process_group` after it, must not clear the hang
  that caused it.
- The backend's timeout. It ends the waiters, and the evidence with them. So the monitor keeps a look from any wait that
  is longer than all before it. Healthy waits are shorter than the timeout, so a hang always gets one, and a healthy job
  gets few.
- Copies of frames. A frame that the probe held would keep its variables alive, and `rdzv://` finishes a start in a
  finalizer. So the probe copies each stack at once.
- Work has a clock of its own. It ends a stall, but not a wait for a rank that is busy with something else. A thread's
  CPU clock shows that it has woken at all, and its bytecode whether the loop around its sleep is a `while`. If the GIL
  silences the probe, the agent reads the process's counters. Whatever cannot be seen counts as work.
- Steps. A global hook of PyTorch's counts them, hidden from `torch.compile`, which would compile again for each count.
  The optimizer's own count is read at the first step, after each load and every 1000 steps. From a GPU it is copied to
  pinned memory behind the queued work, and the probe's thread reads that with no call to CUDA. The server stores the
  step once a minute and at each generation's end.
- Bounded traffic. A group's ranks travel as start, stop and step. The server asks only when the whole job has stood
  still, and again after each further `--hang-warning`.

Causes
------
A worker that loses a peer fails too, and must not be blamed. So a `Fault` has a *symptom*: `lost_peer`, `timed_out`,
`waited` or none. `session/symptoms.py` decides it where the failure is seen, from each exception's type and origin, and
reads a message only if it is PyTorch's or rdzv's. For a process that left no exception, it looks for the backends'
exact phrases in what it printed. The server acts on the kind and the symptom, and never reads the text.

The agent also gives a fault a *signature*, a hash of its message without numbers, by which the server finds errors that
hosts share. An exception that is still being handled is a cause only if the handler's bytecode goes on to raise or
exit, since a whole training may run inside an `except ImportError`.
"""
