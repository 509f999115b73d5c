import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import v2

from jsnorm.spec.train import TrainSpec
from jsnorm.tasks.image_classification import mixing
from jsnorm.tasks.image_classification.augmentation import OPERATIONS, RANDOM_VALUE_COUNT
from jsnorm.tasks.image_classification.task import ImageClassification
from jsnorm.training.sampler import BatchSampler


def create_images(count, height=32, width=40):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(20, 200, (count, height, width, 3), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize(("size", "min_area"), [((32, 32), 0.08), ((20, 90), 0.3)])
def test_crop_boxes_have_torchvision_distribution(size, min_area):
    torch.manual_seed(0)
    transform, image = v2.RandomResizedCrop(size, (min_area, 1)), torch.zeros(3, *size)
    expected = np.array([list(transform.make_params([image]).values()) for _ in range(1500)])
    actual = mixing.draw_crop_boxes(np.random.default_rng(0), 20_000, *size, min_area)
    assert ks_2samp(actual, expected).pvalue.min() > 0.01
    assert (actual[:, :2] + actual[:, 2:] <= size).all()


def test_resize_crops_matches_torchvision(device):
    images = create_images(40)
    boxes = torch.tensor(mixing.draw_crop_boxes(np.random.default_rng(0), 40, 32, 40, 0.001))
    actual_images = mixing.resize_crops(images.to(device), boxes.float().to(device)).cpu()
    for image, box, actual in zip(images, boxes.int().tolist(), actual_images, strict=True):
        expected = v2.functional.resized_crop(image.permute(2, 0, 1).float(), *box, [32, 40])
        assert (actual - expected.permute(1, 2, 0)).abs().max() < 0.51


class RecordingAugMix(v2.AugMix):
    """Records torchvision's random choices as a row of `apply_augmix`'s parameters."""

    def record_parameters(self, image):
        self.weights, self.chains, self.image = [], [], image
        output = self(image)
        (image_weight, chains_weight), chain_weights = self.weights
        steps = [*(chain + [[0, 0, 1]] * 2)[:3] for chain in self.chains]
        return output, [image_weight, *(chains_weight * chain_weights), *np.ravel(steps)]

    def _sample_dirichlet(self, concentrations):
        weights = super()._sample_dirichlet(concentrations)
        self.weights.append(weights[0].numpy())
        return weights

    def _apply_image_or_video_transform(self, image, name, magnitude, **options):
        if image.data_ptr() == self.image.data_ptr():
            self.chains.append([])
        magnitudes = self._AUGMENTATION_SPACE[name][0](10, *image.shape[-2:])
        level = 0 if magnitudes is None else int((magnitudes - abs(magnitude)).abs().argmin())
        operation = [o.replace("_", "") for o in OPERATIONS].index(name.lower())
        self.chains[-1].append([operation, level, -1 if magnitude < 0 else 1])
        return super()._apply_image_or_video_transform(image, name, magnitude, **options).clone()


@pytest.fixture(scope="module")
def recorded_augmix():
    torch.manual_seed(0)
    images, transform = create_images(150), RecordingAugMix(all_ops=False)
    channels_first = images.permute(0, 3, 1, 2).contiguous()
    outputs, parameters = zip(*map(transform.record_parameters, channels_first), strict=True)
    return images, torch.stack(outputs).permute(0, 2, 3, 1), np.array(parameters)


def test_apply_augmix_matches_torchvision(recorded_augmix, device):
    images, expected, parameters = recorded_augmix
    actual = mixing.apply_augmix(images.to(device), torch.tensor(parameters).float().to(device))
    # torchvision truncates the mix. A tie in rounding may move a value across a threshold.
    is_mismatch = (actual.cpu() - 0.5 - expected).abs() > 1.5
    assert is_mismatch.float().mean((1, 2, 3)).max() < 0.01


def test_augmix_parameters_have_torchvision_distribution(recorded_augmix):
    expected = recorded_augmix[2]
    actual = mixing.draw_augmix_parameters(np.random.default_rng(0), 5000)
    assert ks_2samp(actual[:, :4], expected[:, :4]).pvalue.min() > 0.01
    steps = [parameters[:, 4:].reshape(-1, 3) for parameters in (actual, expected)]
    assert set(steps[0][:, 0]) == set(steps[1][:, 0])
    assert ks_2samp(steps[0][:, 0], steps[1][:, 0]).pvalue > 0.01
    geometric = [s[(s[:, 0] > 0) & (s[:, 0] <= OPERATIONS.index("rotate"))] for s in steps]
    assert ks_2samp(*(s[:, 1] * s[:, 2] for s in geometric)).pvalue > 0.01


def test_mixup_matches_torchvision(device):
    images, labels = create_images(6), torch.tensor([0, 3, 3, 1, 2, 0])
    transform = v2.MixUp(num_classes=4)
    transform.make_params = lambda _: {"lam": 0.3}
    expected_images, expected_targets = transform(images.permute(0, 3, 1, 2).float(), labels)
    arguments = (values.to(device) for values in (images, labels, torch.tensor(0.3)))
    actual_images, actual_targets = mixing.apply_mixup(*arguments, 4)
    torch.testing.assert_close(actual_images.cpu().permute(0, 3, 1, 2), expected_images)
    torch.testing.assert_close(actual_targets.cpu(), expected_targets)
    logits = torch.eye(4, device=device)[labels]
    correct_count = ImageClassification((32, 40, 3), 4).count_correct(logits, actual_targets)
    assert correct_count.item() == pytest.approx(4 * 0.3 + 2)  # Two share their partner's class.


def test_parameters_depend_only_on_seed_and_epoch():
    task, images = ImageClassification((32, 40, 3), 4), create_images(8).numpy()

    def draw_values(augment, seed=0, epoch=1):
        spec = TrainSpec(augment=augment, batch_size=8)
        sampler = BatchSampler([[images]], np.zeros(8, int), spec, seed, RANDOM_VALUE_COUNT)
        [batch] = sampler.iterate_epoch(
            epoch, torch.device("cpu"), lambda rng, count: task.draw_parameters(rng, count, spec)
        )
        assert task.augment_batch(*batch, spec)[0].shape == images.shape
        return batch.random_values

    values = draw_values(["crop", "randaugment", *mixing.PARAMETER_COUNTS])
    assert torch.equal(values[:, :RANDOM_VALUE_COUNT], draw_values("crop"))
    assert torch.equal(values[:, -1], draw_values("mixup")[:, -1])
    assert not torch.equal(values[:, -1], draw_values("mixup", seed=1)[:, -1])
    assert not torch.equal(values[:, -1], draw_values("mixup", epoch=2)[:, -1])
