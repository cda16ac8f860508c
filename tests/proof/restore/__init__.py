"""A seeded walk through every operation of the core, which may be replaced by a restored one after any step."""
