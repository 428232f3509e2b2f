"""Calls back when a module's code has run, whether or not its import has begun."""

from __future__ import annotations

import sys
from collections.abc import Callable, Container
from importlib.machinery import ModuleSpec
from typing import Any

Callback = Callable[[str], None]


class AfterImport:
    """A finder for `sys.meta_path` that passes each of `names` on, once it is imported."""

    def __init__(self, names: Container[str], callback: Callback) -> None:
        self._names, self._callback = names, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        hooks = list(sys.meta_path)  # another thread may remove this one meanwhile
        later = hooks[hooks.index(self) + 1 :] if self in hooks else []
        finders = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec

    def awaits(self, name: str) -> bool:
        """Whether this module's code is still running. If so, the callback comes at its end."""
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is None or not getattr(spec, "_initializing", False):
            return False
        callback, plain = self._callback, type(spec)

        # Python has no hook for the end of an import that has begun, but it clears this flag.
        def watch(spec: Any, attribute: str, value: Any) -> None:
            object.__setattr__(spec, attribute, value)
            if attribute == "_initializing" and not value:
                object.__setattr__(spec, "__class__", ModuleSpec)
                callback(name)

        spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": watch})
        return True


class _Loader:
    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module.__name__)
