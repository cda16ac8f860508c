"""A job's life: its generations in turn, its restarts, its history and its outcome."""
