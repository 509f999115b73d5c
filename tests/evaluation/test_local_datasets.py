import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import jsnorm
from jsnorm.core.errors import InvalidInputError, NotFoundError
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES
from jsnorm.data.store import DataStore
from tests.data.samples import create_random_images, save_image

pytestmark = pytest.mark.usefixtures("home")

IMAGES = create_random_images(12, 8, 8, 3)
LABELS = np.arange(12) // 4
INPUTS = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255


def create_model(class_count=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, class_count))


def compute_nll(logits, labels=LABELS):
    return pytest.approx(nn.functional.cross_entropy(logits, torch.tensor(labels)).item(), rel=1e-5)


def write_directory(root, class_names="abc"):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        save_image(root / class_names[label] / f"{index:02}.png", image)
    return root


@pytest.mark.parametrize(
    "create_dataset",
    [
        lambda root: root,
        str,
        ImageFolder,
        lambda root: ImageFolder(root, transforms.ToTensor()),
        lambda root: Subset(ImageFolder(root, transforms.PILToTensor()), range(11, -1, -1)),
        lambda _: TensorDataset(INPUTS, torch.tensor(LABELS)[:, None]),
        lambda _: [{"image": x, "label": y} for x, y in zip(IMAGES, LABELS, strict=True)],
    ],
)
def test_evaluate_scores_all_items_and_installs_nothing(create_dataset, tmp_path, home):
    model, root = create_model(), write_directory(tmp_path / "cifar10")
    table = jsnorm.evaluate(model, create_dataset(root), "gaussian_noise", 3)
    noisy = torch.tensor(jsnorm.corrupt(IMAGES, "gaussian_noise", 3)).permute(0, 3, 1, 2) / 255
    assert table["nll"].tolist() == [compute_nll(model(INPUTS)), compute_nll(model(noisy))]
    assert table["dataset"][0] != "cifar10"
    assert DataStore().list_dataset_names() == list((home / "cache" / "scratch").iterdir()) == []


def test_evaluate_directory_equals_its_imported_test_split(tmp_path):
    write_directory(tmp_path / "pets" / "train")
    write_directory(tmp_path / "pets" / "val")
    (tmp_path / "pets" / "val" / "a" / "00.png").unlink()
    direct = jsnorm.evaluate(create_model(), tmp_path / "pets", "clean")
    jsnorm.import_data(tmp_path / "pets")
    assert direct.equals(jsnorm.evaluate(create_model(), "pets", "clean"))
    assert direct["images"][0] == 11


def test_evaluate_matches_labels_to_model_outputs(tmp_path):
    model, outputs = create_model(1000), [5, 50, 500]
    root, logits = (
        write_directory(tmp_path / "a", [IMAGENET_CLASSES[i] for i in outputs]),
        model(INPUTS),
    )
    for dataset, expected in (
        (ImageFolder(root), compute_nll(logits[:, outputs])),
        (ImageFolder(root, None, outputs.__getitem__), compute_nll(logits, np.repeat(outputs, 4))),
        (TensorDataset(INPUTS, torch.tensor(LABELS)), compute_nll(logits)),
    ):
        assert jsnorm.evaluate(model, dataset, "clean")["nll"][0] == expected
    assert model.training


def test_evaluate_uses_installed_frost_images(shared):
    jsnorm.import_data(shared / "data" / "frost")
    table = jsnorm.evaluate(create_model(), list(zip(IMAGES, LABELS, strict=True)), "frost", 1)
    assert table["corruption"].tolist() == ["clean", "frost"]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (TensorDataset(2 * INPUTS - 1, torch.tensor(LABELS)), r"dataset\[0\].*remove Normalize"),
        (TensorDataset(INPUTS, torch.zeros(12, 8, 8)), "label must be one integer"),
        (TensorDataset(INPUTS, 1 - torch.tensor(LABELS)), r"dataset\[8\]: the label"),
        (TensorDataset(INPUTS), r"expected \(image, label\)"),
        (DataLoader(TensorDataset(INPUTS)), r"pass its \.dataset"),
        ([], "no items"),
        ("digit", "nearest valid value is 'digits'"),
        ("absent/directory", "does not exist"),
    ],
)
def test_evaluate_rejects_unusable_dataset(dataset, message):
    with pytest.raises((InvalidInputError, NotFoundError), match=message):
        jsnorm.evaluate(create_model(), dataset, "clean")


def test_each_item_is_read_once_even_if_the_dataset_reuses_its_buffer():
    buffer, indices = np.empty_like(IMAGES[0]), []

    class BufferedDataset:
        def __len__(self):
            return len(IMAGES)

        def __getitem__(self, index):
            indices.append(index)
            buffer[:] = IMAGES[index]
            return buffer, LABELS[index]

    table = jsnorm.evaluate(model := create_model(), BufferedDataset(), "clean")
    assert table.nll[0] == compute_nll(model(INPUTS))
    assert sorted(indices) == list(range(len(IMAGES)))
