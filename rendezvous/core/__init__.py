"""The rules of the service. Nothing here touches a socket, a disk or a clock. `core.py` is the way in."""
