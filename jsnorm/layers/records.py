"""The stored description of a norm layer. Importing this does not load PyTorch."""

from pydantic import BaseModel


class Histogram(BaseModel):
    edges: list[float]
    counts: list[int]


class LayerRecord(BaseModel):
    """A norm layer after training. Fields that its kind lacks are None."""

    name: str
    type: str
    noise_lambda: float | None = None
    mean_shrink: float | None = None
    var_shrink: float | None = None
    running_mean: Histogram | None = None
    running_var: Histogram | None = None
