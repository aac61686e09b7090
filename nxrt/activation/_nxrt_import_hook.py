"""A post-import hook. `wrapt` has one, but this must load in any interpreter, and at no cost.

`startup/sitecustomize.py` imports it as a top-level module, hence its name.
"""

import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any


class ImportHook:
    """A finder that calls `callback(name)` at the end of the import of each module in `names`."""

    def __init__(self, names: "Container[str]", callback: "Callable[[str], None]") -> None:
        self._names, self._callback = names, callback

    def install(self) -> None:
        # A new list each time, since another thread's import may be walking the old one.
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        finders = sys.meta_path
        if name not in self._names or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, lambda: self._callback(name))
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any", callback: "Callable[[], None]") -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback()
