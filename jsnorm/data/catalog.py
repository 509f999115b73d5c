"""Register the built-in datasets, and describe the registered and the imported ones."""

from jsnorm.core.errors import create_unknown_name_error
from jsnorm.core.registries import datasets as registry
from jsnorm.core.registries.corruptions import IMAGE_MODALITY
from jsnorm.core.registries.datasets import DatasetDefinition, Download, register_dataset
from jsnorm.core.registries.tasks import DEFAULT_TASK, get_task

# Every registry lookup imports this module, including a layer's.
lazy from jsnorm.core.settings import Settings
lazy from jsnorm.data.store import DataStore
lazy from jsnorm.schemas.datasets import DatasetInfo

BUILT_IN_IMAGE_SIZE = 32
BUILT_IN_IMAGE_SHAPE = (BUILT_IN_IMAGE_SIZE, BUILT_IN_IMAGE_SIZE, 3)
FROST_DOWNLOAD_NAME = "frost"

_CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_CIFAR100_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab
    crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse
    mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy
    porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper
    snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television
    tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""

register_dataset(
    DatasetDefinition(
        name="cifar10",
        task=DEFAULT_TASK,
        sample_shape=BUILT_IN_IMAGE_SHAPE,
        train_size=50_000,
        test_size=10_000,
        class_names=tuple(_CIFAR10_CLASSES.split()),
        archive=Download(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            "md5:c32a1d4ab5d03f1284b67883e8d87530",
        ),
        corrupted_archive=Download(
            "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar",
            "md5:56bf5dcef84df0e2308c6dcbcbbd8499",
        ),
    )
)
register_dataset(
    DatasetDefinition(
        name="cifar100",
        task=DEFAULT_TASK,
        sample_shape=BUILT_IN_IMAGE_SHAPE,
        train_size=50_000,
        test_size=10_000,
        class_names=tuple(_CIFAR100_CLASSES.split()),
        archive=Download(
            "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
            "md5:eb9058c3a382ffc7106e4002c42a8d85",
        ),
        corrupted_archive=Download(
            "https://zenodo.org/records/3555552/files/CIFAR-100-C.tar",
            "md5:11f0ed0f1191edbf9fa23466ae6021d3",
        ),
    )
)
register_dataset(
    DatasetDefinition(
        name="digits",
        task=DEFAULT_TASK,
        sample_shape=BUILT_IN_IMAGE_SHAPE,
        train_size=1297,
        test_size=500,
        class_names=tuple("0123456789"),
        generator="jsnorm.data.digits:generate_digits",
    )
)


def get_dataset_info(name: str, settings: Settings | None = None) -> DatasetInfo:
    store = DataStore(settings)
    if manifest := store.get_manifest(name):
        train, test = manifest.splits.get("train"), manifest.splits["test"]
        return DatasetInfo(
            name=name,
            task=manifest.task,
            classes=len(manifest.class_names),
            class_names=manifest.class_names,
            train_size=train.size if train else 0,
            test_size=test.size,
            height=manifest.height,
            width=manifest.width,
            sample_shape=manifest.sample_shape,
            installed=test.images is not None,
            published=store.list_precomputed_corruptions(name),
            preparation=manifest.preparation,
        )
    if definition := registry.find_dataset(name):
        height, width = get_image_size(definition)
        return DatasetInfo(
            name=name,
            task=definition.task,
            classes=len(definition.class_names),
            class_names=definition.class_names,
            train_size=definition.train_size,
            test_size=definition.test_size,
            height=height,
            width=width,
            sample_shape=definition.sample_shape,
            installed=definition.generator is not None,
            published=store.list_precomputed_corruptions(name),
        )
    raise create_unknown_name_error("dataset", name, _list_all_names(store))


def list_datasets(settings: Settings | None = None) -> list[DatasetInfo]:
    """Describe the registered datasets, then the imported ones."""
    store = DataStore(settings)
    return [get_dataset_info(name, store.settings) for name in _list_all_names(store)]


def list_download_names() -> list[str]:
    """Return the names that `jsnorm data download` accepts, which no import may use."""
    definitions = registry.list_datasets(lambda d: bool(d.generator or d.archive))
    return [
        *(definition.name for definition in definitions),
        *(f"{definition.name}-c" for definition in definitions if definition.corrupted_archive),
        FROST_DOWNLOAD_NAME,
    ]


def get_image_size(definition: DatasetDefinition) -> tuple[int, int] | tuple[None, None]:
    """Return the height and width, which are None unless the samples are images."""
    if get_task(definition.task).modality != IMAGE_MODALITY:
        return None, None
    return definition.sample_shape[0], definition.sample_shape[1]


def _list_all_names(store: DataStore) -> list[str]:
    registered_names = [definition.name for definition in registry.list_datasets()]
    return list(dict.fromkeys([*registered_names, *store.list_dataset_names()]))
