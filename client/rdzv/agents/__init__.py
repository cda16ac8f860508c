"""The rules that all agents share: `rdzv run`, the sidecar and the torchrun backend."""
