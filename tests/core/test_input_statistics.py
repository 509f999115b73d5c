import numpy as np
import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.input_statistics import parse_input_statistics


@pytest.mark.parametrize(
    "mean",
    ["0.1,0.2,0.3", "(0.1, 0.2, 0.3)", "[.1 .2 .3]", (0.1, 0.2, 0.3), np.array([0.1, 0.2, 0.3])],
)
def test_parse_input_statistics_accepts_common_formats(mean):
    assert parse_input_statistics(mean, "None") == ((0.1, 0.2, 0.3), (1, 1, 1))


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        ("0,5", 1, "^mean is R,G,B"),
        ("0,4,0,5,0,4", 1, "^mean is R,G,B"),
        ("nan", 1, "^mean is R,G,B"),
        ("", 1, "^mean is R,G,B"),
        (0, 0, "^std must be above 0"),
        ("125,123,114", "63", "^mean .* by 255"),
        (0.5, "63", "^std .* by 255"),
    ],
)
def test_parse_input_statistics_rejects_invalid_values(mean, std, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_input_statistics(mean, std)
