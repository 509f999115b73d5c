import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.data.catalog import get_dataset_info
from jsnorm.spec.further_datasets import check_further_dataset


def test_integer_classes_in_text_order_do_not_match_those_in_numeric_order():
    names = tuple(map(str, range(12)))
    numeric, text = (
        get_dataset_info("digits").model_copy(
            update={"name": name, "classes": 12, "class_names": class_names}
        )
        for name, class_names in (("numeric", names), ("text", tuple(sorted(names))))
    )
    with pytest.raises(InvalidInputError, match="has '2' as class 2, and text has '10'"):
        check_further_dataset(text, numeric)
    with pytest.raises(InvalidInputError, match="has '10' as class 2, and numeric has '2'"):
        check_further_dataset(numeric, text)
