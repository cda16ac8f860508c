"""Protocols that the workers speak on their own host, carried to the server over the agent's session."""
