from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import deltaE_ciede2000, rgb2lab

from jsnorm.core.registries.norms import list_norms
from jsnorm_dashboard.palette import COLORS, Palette

NORM_NAMES = [norm.name for norm in list_norms()]
# Machado, Oliveira and Fernandes (2009), at full severity, in linear RGB.
VISION_MATRICES = {
    "usual": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def compute_min_distance(colors, vision):
    linear = (np.array([list(bytes.fromhex(color[1:])) for color in colors]) / 255) ** 2.2
    simulated = rgb2lab((linear @ np.transpose(VISION_MATRICES[vision])).clip(0, 1) ** (1 / 2.2))
    return min(deltaE_ciede2000(*pair) for pair in combinations(simulated, 2))


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_colors_are_distinct_under_color_blindness(vision):
    assert compute_min_distance(COLORS, vision) > 6
    paper_colors = [
        Palette([])[kind].color for kind in ("batch", "js_batch", "r_layer", "instance")
    ]
    assert compute_min_distance(paper_colors, vision) > 12


@given(st.lists(st.sampled_from(NORM_NAMES) | st.text(min_size=1), max_size=12, unique=True))
def test_palette_assigns_unique_and_stable_colors(labels):
    palette = Palette(labels)
    assert len({palette[label].color for label in labels}) == len(labels)
    assert all(palette[label] == Palette(labels[::-1])[label] for label in labels)
    assert all(palette[label] == Palette([])[label] for label in labels if label in NORM_NAMES)


def test_palette_gives_sweep_shades_of_one_hue():
    sweep = [f"js_batch(batch_size={size}, lr=1e-05)" for size in (32, 128, 512)]
    palette = Palette([*sweep, "js_batch(penalty=ridge)", "js_batch+tent"])
    shades = np.array([list(bytes.fromhex(palette[label].color[1:])) for label in sweep])
    assert (shades.argmax(1) == 2).all()
    assert (np.diff(shades.sum(1)) < 0).all()
    assert palette["js_batch(penalty=ridge)"].color in COLORS[len(NORM_NAMES) :]


def test_palette_gives_norm_color_to_only_one_label():
    norms = {"A": "js_batch", "B": "js_batch", "C": "batch"}
    palette = Palette([*norms, "batch"], norms)
    assert palette["A"] == Palette([])["js_batch"]
    assert len({palette[label].color for label in [*norms, "batch"]}) == 4
