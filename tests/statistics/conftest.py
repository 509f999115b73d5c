import warnings

import pytest


@pytest.fixture(autouse=True)
def raise_on_runtime_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        yield
