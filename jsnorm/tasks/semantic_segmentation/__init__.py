"""Semantic segmentation. This module registers the task, and does not load PyTorch."""

from jsnorm.core.registries.corruptions import IMAGE_MODALITY
from jsnorm.core.registries.datasets import DatasetDefinition, register_dataset
from jsnorm.core.registries.metrics import MetricDefinition, register_metric
from jsnorm.core.registries.models import ModelDefinition, register_model
from jsnorm.core.registries.tasks import TaskDefinition, register_task
from jsnorm.tasks.semantic_segmentation.metrics import compute_miou, compute_pixel_accuracy

TASK_NAME = "semantic_segmentation"
CLASS_METRIC = "iou"
"""Each cell also stores `iou_LABEL` for the classes that mIoU averages."""
IGNORE_LABEL = 255
"""The mask value of a pixel that counts in neither the loss nor the metrics."""

CITYSCAPES_CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
"""By `labelId`, in the order of `trainId`."""

_TORCHVISION_ARCHITECTURES = (
    *("fcn_resnet50", "fcn_resnet101", "lraspp_mobilenet_v3_large"),
    *("deeplabv3_resnet50", "deeplabv3_resnet101", "deeplabv3_mobilenet_v3_large"),
)

register_metric(MetricDefinition("miou", "mIoU", False, "fraction", compute_miou))
register_metric(
    MetricDefinition("pixel_accuracy", "pixel accuracy", False, "fraction", compute_pixel_accuracy)
)
register_task(
    TaskDefinition(
        name=TASK_NAME,
        title="semantic segmentation",
        modality=IMAGE_MODALITY,
        metrics=("miou", "error", "pixel_accuracy", "drop", "mce", "relative_mce"),
        implementation=f"{__name__}.task:SemanticSegmentation",
        augmentations=("crop", "flip", "scale"),
        importer=f"{__name__}.importer:import_segmentation",
        class_metric=CLASS_METRIC,
        supports_crop_size=True,
    )
)
register_dataset(
    DatasetDefinition(
        name="toy-scenes",
        task=TASK_NAME,
        sample_shape=(32, 48, 3),
        train_size=256,
        test_size=64,
        class_names=("sky", "ground", "disk", "box"),
        generator=f"{__name__}.toy_scenes:generate_splits",
    )
)
# Its download needs an account, so users import it. The preset needs its definition before that.
register_dataset(
    DatasetDefinition(
        name="cityscapes",
        task=TASK_NAME,
        sample_shape=(1024, 2048, 3),
        train_size=2975,
        test_size=500,
        class_names=tuple(CITYSCAPES_CLASSES.values()),
    )
)
register_model(
    ModelDefinition(
        "unet",
        "A small U-Net for segmentation",
        f"{__name__}.unet:UNet",
        task=TASK_NAME,
        adaptive_learning_rate=5e-3,
    )
)
for _architecture in _TORCHVISION_ARCHITECTURES:
    register_model(
        ModelDefinition(
            f"torchvision/{_architecture}",
            f"torchvision's {_architecture}",
            f"{__name__}.third_party:build_torchvision_model",
            task=TASK_NAME,
            adaptive_learning_rate=1e-3,
        )
    )
for _width in 18, 32, 48:
    register_model(
        ModelDefinition(
            f"timm/hrnetv2_w{_width}",
            f"HRNetV2-W{_width}, on timm's backbone",
            f"{__name__}.third_party:HRNetV2",
            arguments=(_width,),
            task=TASK_NAME,
            adaptive_learning_rate=1e-3,
        )
    )
