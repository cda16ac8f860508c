import pytest

from tests.compatibility.versions import RELEASED_COMMITS, extract


@pytest.fixture(scope="session", params=RELEASED_COMMITS, ids=lambda commit: commit[:7])
def released(request, tmp_path_factory):
    return extract(request.param, tmp_path_factory.mktemp("released"))
