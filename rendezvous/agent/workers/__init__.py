"""The workers' processes: the supervisor that is their parent, their output, their signals, and the probe.

The supervisor is a small process in a session of its own, which lives as long as the agent. It is the workers' parent
and adopts their orphans. It kills all its descendants when the agent tells it to, or when its socket to the agent
closes, which also happens on SIGKILL. After a success it exits and leaves them running. If the supervisor is the one
killed, the agent inherits its descendants, does the same, and starts another. `termination.py` decides which process
gets a signal, and when. The supervisor also pauses the workers when their lease runs out.
"""
