"""What runs on a worker's host: one member that stands for the workers there."""
