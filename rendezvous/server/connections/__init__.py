"""One class for each protocol, which turns a connection's bytes into requests for the core."""
