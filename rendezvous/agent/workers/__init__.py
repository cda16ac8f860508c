"""The workers' processes: the supervisor that is their parent, their output, their signals, and the probe."""
