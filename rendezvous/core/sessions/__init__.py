"""Who a client is, for how long, and how each of its requests takes effect exactly once."""
