import pytest


@pytest.fixture(autouse=True)
def _use_temporary_home(home):
    """Every test here installs data."""
