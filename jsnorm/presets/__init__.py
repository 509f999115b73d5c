"""The papers' studies as job specs. A preset's first line describes it."""

from importlib.resources import files

from jsnorm.core.errors import create_unknown_name_error


def list_presets() -> dict[str, str]:
    """Return each preset's name and one-line description."""
    return {name: text.partition("\n")[0].lstrip("# ") for name, text in _read_presets().items()}


def read_preset(name: str) -> str:
    texts = _read_presets()
    if name not in texts:
        raise create_unknown_name_error("preset", name, texts)
    return texts[name]


def _read_presets() -> dict[str, str]:
    preset_files = [file for file in files(__name__).iterdir() if file.name.endswith(".yaml")]
    return dict(sorted((f.name.removesuffix(".yaml"), f.read_text("utf-8")) for f in preset_files))
