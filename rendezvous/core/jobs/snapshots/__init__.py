"""Which snapshots the agents keep, and which one a generation restores."""
