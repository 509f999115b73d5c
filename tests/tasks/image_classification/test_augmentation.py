import pytest
import torch
from torchvision.transforms import InterpolationMode, RandAugment
from torchvision.transforms.autoaugment import _apply_op

from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.image_classification.augmentation import (
    OPERATIONS,
    RANDOM_VALUE_COUNT,
    apply_operations,
    augment_images,
)


def create_random_images(count, height=32, width=32):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(20, 200, (count, height, width, 3), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("magnitude", [9, 23])
def test_apply_operations_matches_torchvision(magnitude, sign, device):
    images = create_random_images(len(OPERATIONS), 32, 40)
    images[-2:, ..., 0] = 7  # A constant channel has no contrast to stretch or equalize.
    operations, signs = torch.arange(len(images)), torch.full((len(images),), float(sign))
    arguments = (values.to(device) for values in (images, operations, signs))
    actual_images = apply_operations(*arguments, magnitude / 30).cpu()
    space = RandAugment()._augmentation_space(31, (32, 40))
    for image, actual, (name, (ranges, signed)) in zip(
        images, actual_images, space.items(), strict=True
    ):
        amount = float(ranges[magnitude]) * (sign if signed else 1) if ranges.ndim else 0.0
        expected = _apply_op(image.permute(2, 0, 1), name, amount, InterpolationMode.NEAREST, None)
        # Rounding may move a value by one, or break a tie between source pixels.
        is_mismatch = (actual.int() - expected.permute(1, 2, 0)).abs() > 1
        assert is_mismatch.float().mean() < 0.01, name


def test_augment_images_yields_all_crops_and_flips_half():
    image = create_random_images(1)
    padded = torch.nn.functional.pad(image[0], (0, 0, 4, 4, 4, 4))
    windows = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    unflipped = {window.numpy().tobytes() for window in windows}
    mirrored = {window.flip(1).numpy().tobytes() for window in windows}
    random_values = torch.rand(2000, RANDOM_VALUE_COUNT, generator=torch.Generator().manual_seed(0))

    def list_outputs(augmentations):
        results = augment_images(
            image.expand(2000, -1, -1, -1), random_values, TrainSpec(augment=augmentations)
        )
        return [result.numpy().tobytes() for result in results]

    both = list_outputs(True)
    assert set(both) == unflipped | mirrored
    assert 900 < sum(result in mirrored for result in both) < 1100
    assert set(list_outputs("crop")) == unflipped
    assert set(list_outputs("flip")) == {i.numpy().tobytes() for i in (image, image.flip(2))}


def test_augment_images_skips_randaugment_without_regularization():
    images, random_values = (
        create_random_images(32),
        torch.linspace(0, 0.99, 32)[:, None].expand(-1, RANDOM_VALUE_COUNT),
    )
    spec = TrainSpec(augment="randaugment", regularization=0)
    assert torch.equal(augment_images(images, random_values, spec), images)
    assert not torch.equal(
        augment_images(images, random_values, TrainSpec(augment="randaugment")), images
    )
