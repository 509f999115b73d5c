from io import BytesIO

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def frost_images(monkeypatch):
    """Replace the frost images with five uniform ones, of the values 40, 80, ... 200."""
    buffers = [BytesIO() for _ in range(5)]
    for number, buffer in enumerate(buffers, 1):
        Image.fromarray(np.full((200, 300, 3), 40 * number, np.uint8)).save(buffer, "PNG")
    contents = tuple(buffer.getvalue() for buffer in buffers)
    monkeypatch.setattr("jsnorm.data.transform.load_frost_images", lambda settings: contents)
