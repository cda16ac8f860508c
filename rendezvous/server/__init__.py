"""Runs the core on real sockets, a real clock and a journal."""
