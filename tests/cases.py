"""Spreads the cases of a parametrized test over the suites.

`@pytest.mark.cases(quick=2)` keeps the first two in `make test`, and leaves the others to `make test-long`. With
`long=[...]`, only the cases whose ids end in those names are left to that, and the rest to `make test-wide`. For seeds,
`long` may be a count.
"""

from collections import defaultdict

import pytest


def spread(items, is_whole):
    """Unless `is_whole`, some cases may have been left out on the command line."""
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("cases"):
            by_test[item.nodeid.partition("[")[0], bool(item.get_closest_marker("gpu"))].append(item)
    for (test, is_on_gpu), cases in by_test.items():
        chosen = cases[0].get_closest_marker("cases").kwargs
        quick = [case for case in cases if not (case.get_closest_marker("long") or is_on_gpu)][: chosen.get("quick")]
        others = [case for case in cases if case not in quick]
        if isinstance(names := chosen.get("long"), list):
            in_ci = [case for case in others if case.callspec.id.endswith(tuple(names))]
            assert len(in_ci) == len(names) or not is_whole, f"{test} does not have each of {names} once"
        else:
            in_ci = others[:names]
        for case in others:
            if not is_on_gpu:  # `make test-nccl` has those.
                case.add_marker(pytest.mark.long)
            if case not in in_ci:
                case.add_marker(pytest.mark.wide)
