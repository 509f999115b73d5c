"""One package for each task. `base` has the interfaces that a task implements."""

from importlib import import_module

from jsnorm.core.registries import BUILT_IN_MODULES

# Lists and defaults follow the order of registration, which must not depend on which task's
# package a program imports first.
for _module in BUILT_IN_MODULES:
    import_module(_module)
