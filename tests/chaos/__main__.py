"""`python -m tests.chaos FIRST:STOP [AT_ONCE]` runs those seeds. It needs root, for network namespaces."""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.chaos.run import run


def attempt(seed):
    with tempfile.TemporaryDirectory(prefix="rdzv-chaos-") as folder:
        try:
            run(seed, Path(folder))
        except Exception as error:
            print(f"=== seed {seed} failed: {type(error).__name__}: {error}", flush=True)
            return False
    print(f"=== seed {seed} passed", flush=True)
    return True


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1].split(":")))
    with ProcessPoolExecutor(int(sys.argv[2]) if len(sys.argv) > 2 else 4) as pool:
        passed = sum(pool.map(attempt, seeds))
    print(f"{passed} of {len(seeds)} seeds passed")
    sys.exit(passed < len(seeds))
