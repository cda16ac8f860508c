"""`python -m tests.proof.restore 0:20000`, or one seed."""

import sys

from tests.proof.restore.walk import walk

first, _, end = sys.argv[1].partition(":")
seeds = range(int(first), int(end or int(first) + 1))
for seed in seeds:
    walk(seed)
print(f"{len(seeds)} walks passed")
