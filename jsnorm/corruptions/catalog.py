"""Register the image corruptions. This module loads neither Numba nor OpenCV."""

from jsnorm.core.registries.corruptions import CorruptionDefinition, register_corruption

_MASK_IMPLEMENTATIONS = {"elastic_transform": "jsnorm.corruptions.elastic:elastic_mask_transform"}
_SHORT_NAMES = {"gaussian": "Gauss.", "brightness": "Bright.", "contrast": "Contr."}
_SHORT_NAMES |= {"impulse": "Impul.", "defocus": "Defoc.", "pixelate": "Pixel", "jpeg": "JPEG"}


def _register_group(group: str, /, *, is_benchmark: bool = True, **modules: str) -> None:
    """Register each keyword as a corruption, whose value is the module that implements it."""
    for name, module in modules.items():
        first_word = name.partition("_")[0]
        register_corruption(
            CorruptionDefinition(
                name,
                group,
                f"jsnorm.corruptions.{module}:{name}",
                is_benchmark=is_benchmark,
                requires_frost_images=name == "frost",
                mask_implementation=_MASK_IMPLEMENTATIONS.get(name),
                short_name=_SHORT_NAMES.get(first_word, first_word.capitalize()),
            )
        )


_register_group("noise", gaussian_noise="noise", shot_noise="noise", impulse_noise="noise")
_register_group(
    "blur", defocus_blur="blur", glass_blur="blur", motion_blur="blur", zoom_blur="blur"
)
_register_group("weather", snow="weather", frost="weather", fog="weather", brightness="color")
_register_group(
    "digital",
    contrast="color",
    elastic_transform="elastic",
    pixelate="digital",
    jpeg_compression="digital",
)
_register_group(
    "extra",
    is_benchmark=False,
    speckle_noise="noise",
    gaussian_blur="blur",
    spatter="spatter",
    saturate="color",
)
