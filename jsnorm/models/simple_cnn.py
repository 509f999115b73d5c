"""The network of the R-LayerNorm paper."""

from collections.abc import Mapping

from torch import Tensor, nn

from jsnorm.core.errors import InvalidInputError
from jsnorm.models.options import ModelOptions


class SimpleCNN(nn.Module):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__()
        if options.stochastic_depth:
            raise InvalidInputError(
                "simple_cnn has no residual blocks for stochastic depth to drop"
            )
        height, width = options.image_size
        self.conv1 = nn.Conv2d(3, 32, 3, padding=1)
        self.norm1 = nn.BatchNorm2d(32)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.norm2 = nn.BatchNorm2d(64)
        self.pool = nn.MaxPool2d(2)
        self.fc1 = nn.Linear(64 * (height // 4) * (width // 4), 256)
        self.dropout = nn.Dropout(options.dropout)
        self.fc2 = nn.Linear(256, options.class_count)

    def forward(self, x: Tensor) -> Tensor:
        # ReLU and max-pooling commute, and pooling first leaves a quarter of the values.
        x = self.pool(self.norm1(self.conv1(x))).relu()
        x = self.pool(self.norm2(self.conv2(x))).relu()
        logits: Tensor = self.fc2(self.dropout(self.fc1(x.flatten(1)).relu()))
        return logits


def infer_image_size(state: Mapping[str, Tensor]) -> tuple[int, int]:
    """Return an image size for which `SimpleCNN` has the shapes in `state`."""
    for key, weight in state.items():
        if key.endswith("fc1.weight") and weight.ndim == 2:
            return 4, 4 * max(1, weight.shape[1] // 64)  # 64 inputs for each block of 4x4 pixels.
    return ModelOptions.image_size
