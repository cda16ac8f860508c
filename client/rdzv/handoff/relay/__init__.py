"""A relay: a port on loopback for PyTorch's own `TCPStore` client, whose commands go to the server over a session."""
