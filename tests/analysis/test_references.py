import pytest

from jsnorm.analysis.references import check_reference, find_standard_reference
from jsnorm.analysis.study import Study
from jsnorm.core.errors import InvalidInputError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES
from jsnorm.schemas.cells import Cell
from jsnorm.schemas.comparisons import ComparedJob
from jsnorm.schemas.datasets import Manifest, SplitFiles
from jsnorm.tasks.image_classification.alexnet import ALEXNET

NUMBERS = tuple(map(str, range(1000)))


def create_study(name, class_names=None, size=224, kind="evaluate", source="abc"):
    test = SplitFiles(size=1, digest="abc", labels="", images="")
    manifest = class_names and Manifest(
        name=name, class_names=class_names, height=size, width=size, splits={"test": test}
    )
    job = ComparedJob(id=1, name="", kind=kind, finished=True, confirms=None)
    cell = Cell("fog", 1, 0, 1, name, source, "published", None, None, None)
    return Study(name, [job], [], {"layout": (cell,)}, manifest=manifest)


@pytest.mark.parametrize(
    ("study", "expected"),
    [
        (create_study("val", IMAGENET_CLASSES), ALEXNET),
        (create_study("val", IMAGENET_CLASSES, source="abc+def"), ALEXNET),
        (create_study("imagenet", NUMBERS), ALEXNET),
        (create_study("ImageNet-C", kind="import"), ALEXNET),
        (create_study("imagenet", IMAGENET_CLASSES[:100]), None),
        (create_study("imagenet", IMAGENET_CLASSES[:100], kind="import", source=""), None),
        (create_study("imagenet", IMAGENET_CLASSES, source="replaced"), None),
        (create_study("imagenet"), None),
        (create_study("small", IMAGENET_CLASSES, size=64), None),
        (create_study("products", NUMBERS), None),
    ],
)
def test_find_standard_reference_follows_classes(study, expected):
    assert find_standard_reference(study) is expected


def test_check_reference_rejects_other_class_count():
    check_reference(ALEXNET, create_study("products", NUMBERS))
    for study in create_study("imagenet", IMAGENET_CLASSES[:10]), create_study("cifar10"):
        with pytest.raises(InvalidInputError, match=r"all 1,000 classes.* has 10;"):
            check_reference(ALEXNET, study)
