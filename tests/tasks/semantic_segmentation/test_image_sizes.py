"""Images of different sizes, and training on crops."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional
from torchvision.models.segmentation.deeplabv3 import ASPP

import jsnorm
from jsnorm.core.settings import Settings
from jsnorm.data.validation import ValidationSuite
from jsnorm.schemas.tuning import ValidationSplit
from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.semantic_segmentation.task import SemanticSegmentation
from tests.support.runner import build_plans
from tests.tasks.semantic_segmentation.test_importer import save_image

SIZES = [(32, 44), (45, 33), (32, 44), (36, 36), (45, 33)]


@pytest.fixture
def pairs(tmp_path, home):
    """Import all pairs as `mixed`, and each alone as `single-INDEX`, which has no padding."""
    rng = np.random.default_rng(0)
    pairs = [(rng.integers(256, size=(*s, 3)), rng.integers(3, size=s)) for s in SIZES]
    for index, pair in enumerate(pairs):
        for root in "mixed/train", "mixed/test", f"single-{index}/test":
            for directory, pixels in zip(("images", "masks"), pair, strict=True):
                save_image(tmp_path / root / directory / f"{index}.png", pixels)
        jsnorm.import_data(tmp_path / f"single-{index}")
    jsnorm.import_data(tmp_path / "mixed")
    return pairs


@pytest.mark.filterwarnings("ignore:An adapter's batch")
@pytest.mark.parametrize("adapt", ["none", {"kind": "tent", "lr": 1e-8}], ids=["none", "tent"])
def test_evaluate_scores_each_image_at_its_own_size(pairs, adapt):
    """InstanceNorm and both corruptions depend on the whole image, so padding would show."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 3, 3, 2, 1), nn.InstanceNorm2d(3, affine=True))
    table = jsnorm.evaluate(model, "mixed", ["contrast", "elastic_transform"], 3, adapt=adapt)
    assert len(table) == 3
    for row in table.itertuples():
        masks, predictions, cell = [], [], ("test", row.corruption, row.severity)
        for suite in (jsnorm.Suite(f"single-{index}") for index in range(len(pairs))):
            x = torch.tensor(suite.images(*cell)).permute(0, 3, 1, 2) / 255
            logits = functional.interpolate(model(x), x.shape[2:], mode="bilinear")
            predictions += logits.argmax(1).flatten().tolist()
            masks += suite.map_targets(*cell).flatten().tolist()
        expected = jaccard_score(masks, predictions, average="macro", labels=[0, 1, 2])
        assert row.miou == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("adapt", ["batch_stats", {"kind": "tent", "lr": 0}], ids=["stats", "tent"])
@pytest.mark.parametrize(
    ("order", "batches"), [("shuffled", [[0, 2], [1, 4], [3]]), ("dataset", [*zip(range(5))])]
)
def test_adapter_batches_images_by_size(pairs, adapt, order, batches):
    """DeepLab's pooling branch has no batch statistics for an image that is alone."""
    torch.manual_seed(0)
    model = nn.Sequential(ASPP(3, [], 8), nn.Conv2d(8, 3, 1, bias=False)).eval()
    model[0].convs[-1][2].running_var.fill_(1e-3)
    with pytest.warns(UserWarning, match=f"mean batch size is {5 / len(batches):.1f}, although"):
        table = jsnorm.evaluate(
            model, "mixed", "clean", adapt=adapt, adapt_batch_size=3, stream=order
        )
    masks, predictions = [], []
    for batch in batches:
        copy = deepcopy(model)
        for norm in (m for m in copy.modules() if isinstance(m, nn.BatchNorm2d)):
            norm.train(len(batch) > 1 or norm is not copy[0].convs[-1][2])
        x = torch.tensor(np.stack([pairs[i][0] for i in batch])).permute(0, 3, 1, 2) / 255
        predictions += copy(x).argmax(1).flatten().tolist()
        masks += np.stack([pairs[i][1] for i in batch]).flatten().tolist()
    expected = jaccard_score(masks, predictions, average="macro")
    assert table.miou[0] == pytest.approx(expected, abs=2e-4)


def test_validation_suite_keeps_image_sizes(pairs):
    suite = ValidationSuite(jsnorm.Suite("mixed"), "train", (1, 5), ValidationSplit(fraction=0.5))
    for mask, size in zip(suite.labels("test"), suite.get_image_sizes("test"), strict=True):
        assert (np.argwhere(mask != 255).max(0) + 1).tolist() == size.tolist()


@pytest.mark.slow
def test_run_trains_on_crops_of_mixed_sizes(pairs, run):
    train = {"epochs": 1, "batch_size": 2, "lr": 0.01, "crop_size": [24, 64], "augment": ["scale"]}
    evaluate = {"corruptions": ["contrast"], "severities": [1]}
    spec = {"dataset": "mixed", "model": "unet", "norms": ["batch"], "evaluate": evaluate}
    run.settings = Settings()  # Where the dataset is installed.
    outcome = run(build_plans(spec | {"train": train})[0])
    assert [0 < cell.metrics["miou"] < 1 for cell in outcome.cells] == [True, True]
    assert "disabled_fast_paths" not in outcome.record.details


@pytest.mark.parametrize(("crop_size", "expected_size"), [(9, (9, 9)), ([8, 64], (8, 13))])
def test_augment_batch_draws_every_window(crop_size, expected_size):
    """A pixel's label is its index, so a crop's first label gives its offset."""
    mask = torch.arange(11 * 13, dtype=torch.uint8).view(11, 13)
    masks, (height, width) = mask.repeat(200, 1, 1), expected_size
    random_values = torch.rand(200, 4, generator=torch.Generator().manual_seed(0))
    images, crops = SemanticSegmentation((11, 13, 3), 143).augment_batch(
        masks[..., None].repeat(1, 1, 1, 3), masks, random_values, TrainSpec(crop_size=crop_size)
    )
    offsets = [divmod(int(crop[0, 0]), 13) for crop in crops]
    expected = torch.stack([mask[i : i + height, j : j + width] for i, j in offsets])
    assert torch.equal(crops, expected)
    assert torch.equal(images[..., 1], expected)
    assert len(set(offsets)) == (12 - height) * (14 - width)
