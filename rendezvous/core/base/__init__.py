"""What every rule uses: requests and replies, the batch, the time, timers, limits and memory accounts."""
