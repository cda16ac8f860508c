"""The workers' snapshots: their memory, their copies on another host, and their restore."""
