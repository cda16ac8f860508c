"""The agent: one member of a job that stands for the workers of a host or a pod. Start reading at lifecycle.py."""
