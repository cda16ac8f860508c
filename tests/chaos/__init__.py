"""Real agents, each in a network namespace of its own, under a seeded order of faults."""
