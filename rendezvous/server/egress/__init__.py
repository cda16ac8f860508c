"""From the core's replies to bytes: encoded once for many, written in slices, and bounded in memory."""
