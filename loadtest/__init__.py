"""Load tests and benchmarks. Run them from a checkout: `python -m loadtest --help`."""
