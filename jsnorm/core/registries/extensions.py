"""Find the code of a run that an extension, not jsnorm, has registered."""

from collections.abc import Iterable

from jsnorm.core.registries.adapters import find_adapter
from jsnorm.core.registries.models import find_model
from jsnorm.core.registries.norms import find_norm
from jsnorm.core.registries.tasks import find_task


def list_extension_code(
    task: str, model: str, norm: str | None, adapters: Iterable[str] = ()
) -> dict[str, str]:
    """Map `ROLE NAME` to `module:attribute`, for each of these that is implemented elsewhere."""
    entries: dict[str, str] = {}
    if task_definition := find_task(task):
        entries[f"task {task}"] = task_definition.implementation
    if model_definition := find_model(model):
        entries[f"model {model}"] = model_definition.builder
    if norm and (norm_definition := find_norm(norm)) and norm_definition.builder:
        entries[f"norm {norm}"] = norm_definition.builder
    for adapter in filter(None, map(find_adapter, adapters)):
        entries[f"adapter {adapter.name}"] = adapter.implementation
    return {role: entry for role, entry in entries.items() if not entry.startswith("jsnorm.")}
