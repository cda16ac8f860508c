"""The agent's side of `--warm`. probe/site/_rdzv_standby.py is the other.

- A standby is the worker's own command, held in `sitecustomize`. Python itself then runs the script or the module, so
  `__main__`, `sys.path` and tracebacks need no imitation. It is no fork of a template, since forks would share the
  random state that libraries make at import. If it finds that it is of no use, it replaces itself with a cold start.
- Standbys have a supervisor of their own, which becomes the next generation's. So the end of a generation still kills
  every descendant of its supervisor, with no exception to get wrong.
- No nice value. An unprivileged process cannot undo one, and a worker must not keep it.
- Rank 0 starts 40 ms early if it hosts PyTorch's store, since a client that finds no store sleeps for over half a
  second.
"""
