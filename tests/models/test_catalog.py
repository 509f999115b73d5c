import subprocess
import sys

import pytest

from jsnorm.core.errors import InvalidInputError
from jsnorm.core.registries.models import get_model, list_models


@pytest.mark.parametrize(
    "name",
    [
        "resnet21",
        "timm/hf-hub:a",
        "timm/a/b",
        "timm/../a",
        "plugin/os:system",
        "timm/a\n",
        "a/b",
        "timm/*",
        "timm/",
        "timm",
    ],
)
def test_get_model_rejects_paths_and_addresses(name):
    with pytest.raises(InvalidInputError, match="unknown model"):
        get_model(name)


@pytest.mark.parametrize("name", ["resnet50", "torchvision/resnet_50", "TorchVision/resnet50"])
def test_get_model_suggests_torchvision_name(name):
    with pytest.raises(InvalidInputError) as error:
        get_model(name)
    assert error.value.problems[0]["nearest"] == "torchvision/resnet50"


def test_list_models_includes_installed_torchvision_models():
    from torchvision import models

    names = {model.name for model in list_models(include_third_party=True)}
    expected = [*models.list_models(models), *models.list_models(models.segmentation)]
    assert {name for name in names if name.startswith("torchvision/")} == {
        f"torchvision/{name}" for name in expected
    }


def test_registries_resolve_third_party_names_without_torch():
    script = """
import sys
from jsnorm.core.registries.models import get_model
from jsnorm.core.registries.norms import get_norm

for name in "timm/resnet18.a1_in1k", "torchvision/inception_v3", "plugin/mine":
    print(get_model(name).name, get_model(name).is_plugin, get_model(name).has_transform_input)
print(get_norm("plugin/mine").is_plugin, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).splitlines() == [
        "timm/resnet18.a1_in1k False False",
        "torchvision/inception_v3 False True",
        "plugin/mine True False",
        "True False",
    ]
