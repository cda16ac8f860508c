"""The join queue, sealing, rank assignment, and the first cause of a generation's end."""
