"""Snapshots of a rank's training state, in its agent's memory."""

from rdzv.handoff.torch.snapshots.snapshots import Snapshots

__all__ = ["Snapshots"]
