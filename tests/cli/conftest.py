import pytest

from tests.support.processes import BIN


@pytest.fixture
def command(processes):
    return lambda *arguments, **options: processes.start(BIN / "rdzv", *arguments, **options)
