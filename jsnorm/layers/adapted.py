"""Part of the pickle format: stored models name `_blank` for each `LayoutAdapterMixin` layer."""

from jsnorm.layers.wrappers import allocate_adapted_layer

_blank = allocate_adapted_layer
