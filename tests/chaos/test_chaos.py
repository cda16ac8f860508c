"""A few seeds, one for each kind of server. `make chaos` runs more."""

import pytest

from tests.chaos.run import run


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
def test_the_job_holds_under_a_random_order_of_faults(seed, tmp_path):
    run(seed, tmp_path)
