import pytest

from tests.memory import MemoryBooks


@pytest.fixture
def books():
    """Providers `a` and `b` can be looked up and `c` cannot. Equal ones rank in that order."""
    return MemoryBooks()
