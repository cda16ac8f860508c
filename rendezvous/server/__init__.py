"""The listeners that translate between sockets and the core."""
