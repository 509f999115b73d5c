"""Render a Plotly figure as PDF, SVG or PNG at print size, with Kaleido."""

from importlib.util import find_spec
from io import BytesIO
from threading import Lock
from typing import Any

lazy from choreographer.errors import BrowserFailedError, ChromeNotFoundError
lazy from kaleido import calc_fig_sync
lazy from PIL import Image

from jsnorm.core.errors import DataMissingError
from jsnorm.schemas.queries import ImageFormat

IMAGE_MEDIA_TYPES: dict[ImageFormat, str] = {
    "pdf": "application/pdf",
    "svg": "image/svg+xml",
    "png": "image/png",
}
PIXELS_PER_POINT = 1.5
"""A figure's pixels in one TeX point."""
PNG_DPI = 600

_PIXELS_PER_INCH = 72.27 * PIXELS_PER_POINT
_CSS_DPI = 96
_RENDER_LOCK = Lock()
"""Each render starts a browser, so a service runs one at a time."""


def is_kaleido_installed() -> bool:
    return find_spec("kaleido") is not None


def render_image(figure: dict[str, Any], format: ImageFormat) -> bytes:
    """Raise `DataMissingError` if Kaleido or its browser is not installed."""
    if not is_kaleido_installed():
        raise DataMissingError("writing a figure needs Kaleido: pip install 'jsnorm[figures]'")
    options = {
        "format": format,
        "width": figure["layout"]["width"],
        "height": figure["layout"]["height"],
        "scale": (PNG_DPI if format == "png" else _CSS_DPI) / _PIXELS_PER_INCH,
    }
    try:
        with _RENDER_LOCK:
            # MathJax would be downloaded, and would typeset a label that has dollar signs.
            content: bytes = calc_fig_sync(figure, options, kopts={"mathjax": False})
    except (ChromeNotFoundError, BrowserFailedError) as error:
        raise DataMissingError(
            "Kaleido needs a working Chrome or Chromium: install one, or run `kaleido_get_chrome`"
        ) from error
    if format != "png":
        return content
    # The resolution tells a word processor the print size.
    Image.open(BytesIO(content)).save(png := BytesIO(), "png", dpi=(PNG_DPI, PNG_DPI))
    return png.getvalue()
