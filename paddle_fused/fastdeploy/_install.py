"""Rebinds FastDeploy's and Paddle's functions to ours, in modules imported so far and later."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .._paddle import opaque
from ._swaps import OP_MODULE, SWAPS, Swap

_ABSENT = object()


def _bindings_of(values: dict[int, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The module name, namespace and name of each global whose id is in `values`."""
    for module_name, module in list(sys.modules.items()):
        # Past __getattribute__, which would load a lazy module.
        if issubclass(type(module), ModuleType) and module_name.split(".")[0] != "paddle_fused":
            namespace = object.__getattribute__(module, "__dict__")
            yield from (
                (module_name, namespace, name)
                for name, value in list(namespace.items())
                if id(value) in values
            )


def _stand_in(swap: Swap, original: Any) -> Callable[..., Any]:
    """A function of its own, so that `undo` can tell its copies from a user's import of ours."""

    @functools.wraps(swap.ours)
    def stand_in(*arguments: Any, **named: Any) -> Any:
        declined = swap.needs_original and swap.needs_original(*arguments, **named)
        return (original if declined else swap.ours)(*arguments, **named)

    return opaque(stand_in)


class _AfterImport:
    """An import hook that passes each module of `SWAPS` to a callback, once its code has run."""

    def __init__(self, callback: Callable[[ModuleType], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in SWAPS:
            return None
        specs = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self
        )
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._callback(module)


class Installation:
    """What `install` did. As a context manager, it undoes that on exit.

    Attributes:
        replaced: each rebound `module.name`, and what it was, or None if it is new.
            It grows as FastDeploy's modules are imported.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, Any] = {}
        self._originals: dict[
            int, tuple[Any, Any]
        ] = {}  # by the stand-in's id: it, and the original
        self._hook = _AfterImport(self._swap_in)

    def undo(self) -> None:
        """Restores the originals, also where a module copied ours after `install`."""
        if self._hook in sys.meta_path:
            sys.meta_path.remove(self._hook)
        for _, namespace, name in _bindings_of(self._originals):
            original = self._originals[id(namespace[name])][1]
            if original is not _ABSENT:
                namespace[name] = original
            elif namespace["__name__"] == OP_MODULE:  # other holders have nothing to go back to
                del namespace[name]
        self._originals.clear()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _swap_in(self, module: ModuleType) -> None:
        stand_ins = {}
        for swap in SWAPS[module.__name__]:
            original = vars(module).get(swap.name, _ABSENT)
            if id(original) in self._originals or (
                original is _ABSENT and module.__name__ != OP_MODULE
            ):
                continue
            stand_in = _stand_in(swap, original)
            self._originals[id(stand_in)] = stand_in, original
            if callable(original):
                stand_ins[id(original)] = stand_in
            else:
                self.replaced[f"{module.__name__}.{swap.name}"] = None
                setattr(module, swap.name, stand_in)

        for module_name, namespace, name in _bindings_of(stand_ins):
            self.replaced[f"{module_name}.{name}"] = namespace[name]
            namespace[name] = stand_ins[id(namespace[name])]


def install() -> Installation:
    """Swaps our ops in where FastDeploy and Paddle look them up, before or after their import.

    Copies made by `from ... import` are rebound too. Call it in every worker process.
    A second call returns the installation that is in force.
    """
    global _current
    if _current._hook not in sys.meta_path:
        _current = Installation()
        sys.meta_path.insert(0, _current._hook)
        for name in filter(sys.modules.get, SWAPS):
            _current._swap_in(sys.modules[name])
    return _current


_current = Installation()
