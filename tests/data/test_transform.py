import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, ToTensor

import jsnorm
from jsnorm.core.errors import InvalidInputError

IMAGE = np.random.RandomState(0).randint(0, 256, (24, 40, 3), np.uint8)


def test_transform_preserves_input_type_and_bytes():
    transform = pickle.loads(pickle.dumps(jsnorm.Corrupt("shot_noise", 2, seed=3)))
    expected = jsnorm.corrupt(IMAGE, "shot_noise", 2, seed=3)
    planes = torch.from_numpy(expected).permute(2, 0, 1)
    assert np.array_equal(transform(IMAGE), expected)
    assert transform(Image.fromarray(IMAGE)) == Image.fromarray(expected)
    assert torch.equal(transform(torch.from_numpy(IMAGE).permute(2, 0, 1)[None]), planes[None])
    for steps in ([transform, ToTensor()], [ToTensor(), transform]):
        assert torch.equal(Compose(steps)(Image.fromarray(IMAGE)), planes / 255)


def test_transform_converts_palette_image_to_rgb():
    palette, transform = Image.fromarray(IMAGE).quantize(), jsnorm.Corrupt("contrast")
    assert transform(palette) == transform(palette.convert("RGB"))
    assert transform(palette.convert("L")).mode == "L"


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_transform_without_seed_differs_across_loader_workers():
    transform = jsnorm.Corrupt("gaussian_noise", seed=None)
    transform(IMAGE)
    loader = DataLoader([IMAGE] * 4, batch_size=None, collate_fn=transform, num_workers=2)
    assert len({image.tobytes() for image in loader}) == 4


def test_transform_rejects_unknown_name_and_normalized_input():
    with pytest.raises(InvalidInputError, match="'fog'"):
        jsnorm.Corrupt("fogg")
    with pytest.raises(InvalidInputError, match="before Normalize"):
        jsnorm.Corrupt("fog")(torch.full((3, 8, 8), -1.0))
