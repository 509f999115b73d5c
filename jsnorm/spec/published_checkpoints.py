"""Name a library's published weights as a checkpoint, without loading the library."""

from jsnorm.core.errors import InvalidInputError, create_choice_error
from jsnorm.core.imagenet_classes import IMAGENET_CLASSES, are_wordnet_ids
from jsnorm.core.input_statistics import IMAGENET_STATISTICS
from jsnorm.core.registries.models import ModelDefinition, find_model, get_model
from jsnorm.core.registries.tasks import get_task
from jsnorm.schemas.datasets import DatasetInfo
from jsnorm.schemas.records import Checkpoint
from jsnorm.schemas.validation import create_field_error

_FIELD = "checkpoints"


def is_published_name(name: str) -> bool:
    """A stored checkpoint's name has no slash."""
    return "/" in name


def describe_published_checkpoint(name: str, dataset: DatasetInfo) -> Checkpoint:
    """Validate `timm/NAME` or `torchvision/NAME[.TAG]` for `dataset`, as far as the API can."""
    definition, tag = _parse_name(name)
    if definition.task != dataset.task:
        message = f"{name} is not a checkpoint for {get_task(dataset.task).title}"
        raise create_field_error(_FIELD, message)
    # timm also has models with more classes, which only a worker can look up.
    if dataset.classes < len(IMAGENET_CLASSES) and not are_wordnet_ids(dataset.class_names):
        raise create_field_error(
            _FIELD,
            f"{name} predicts ImageNet's classes, and the {dataset.classes:,} classes of "
            f"{dataset.name} are not WordNet ids such as {IMAGENET_CLASSES[0]}; to fine-tune it, "
            f"specify `model: {definition.name}` and `pretrained: true`",
        )
    return Checkpoint(
        name=name,
        model=definition.name,
        published=f"{definition.name}.{tag}" if tag else definition.name,
        classes=len(IMAGENET_CLASSES),
        mean=IMAGENET_STATISTICS[0],
        std=IMAGENET_STATISTICS[1],
        batch_statistics=True,
        digest="",
    )


def _parse_name(name: str) -> tuple[ModelDefinition, str]:
    """Return the model, and the tag of its weights unless that is part of the model's name."""
    model_name, _, tag = (name, "", "") if find_model(name) else name.partition(".")
    try:
        definition = get_model(model_name)
    except InvalidInputError as error:
        raise create_field_error(_FIELD, str(error), error.problems[0].get("nearest")) from None
    if definition.published_loader is None:
        raise create_field_error(
            _FIELD,
            f"{model_name} has no published weights; store yours with `jsnorm checkpoints add`",
        )
    if model_name != name and tag.upper() not in definition.weight_tags:
        choices = [f"{model_name}.{valid_tag}" for valid_tag in definition.weight_tags]
        raise create_choice_error(_FIELD, f"unknown weights {name[:100]!r}", name, choices)
    return definition, tag.upper()
