import pytest

from tests.support.users import public_folder


@pytest.fixture
def public():
    with public_folder() as folder:
        yield folder
