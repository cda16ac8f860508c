"""Intel's oneCCL on CPUs, over NumPy arrays."""

from rdzv.handoff.checks import needs

with needs("NumPy", "oneccl"):
    from rdzv.handoff.oneccl.communicator import DATA_TYPES, REDUCTIONS, Communicator, communicator

__all__ = ["DATA_TYPES", "REDUCTIONS", "Communicator", "communicator"]
