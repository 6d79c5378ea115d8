import pytest

from .pool import close_pools


@pytest.fixture(scope="module", autouse=True)
def pools_of_this_file():
    yield
    close_pools()
