"""Messages and framing, free of I/O and shared by client and server. See docs/protocol.md."""
