import pytest

from jsnorm.core.errors import DataMissingError, InvalidInputError
from jsnorm_worker.compute import _create_failure


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (InvalidInputError("bad value"), ("bad value", False, False)),
        (DataMissingError("no frost"), ("no frost", True, False)),
        (RuntimeError("CUDA fault"), ("RuntimeError: CUDA fault", False, True)),
    ],
)
def test_create_failure_classifies_error(error, expected):
    failure = _create_failure(error)
    assert (failure.reason, failure.fails_job, failure.is_unexpected) == expected
