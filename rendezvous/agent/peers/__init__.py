"""The link between a job's agents, and what rests on it: the network check, and the fence around the workers."""
