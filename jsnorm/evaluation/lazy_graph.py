"""A traced model whose Python code is generated once, after all rewriting."""

from threading import Lock
from typing import Any

from torch import fx

_compilation_lock = Lock()


class LazyGraphModule(fx.GraphModule):
    """Generating the code of a large graph takes as long as evaluating several images."""

    _is_compiled = False

    def recompile(self) -> Any:
        self._is_compiled = False

    def __call__(self, *args: Any) -> Any:
        with _compilation_lock:
            if not self._is_compiled:
                super().recompile()
                self._is_compiled = True
        return self.forward(*args)
