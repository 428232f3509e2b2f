"""Rebinds FastDeploy's and Paddle's functions to ours, in modules imported so far and later."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Container, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from .._paddle import opaque
from ._swaps import OP_MODULE, SWAPS, TENSOR_CLASSES, Swap


class _Binding(NamedTuple):
    path: str
    holder: Any
    name: str
    value: Any


def _holders() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The name, self and members of all that may hold a copy of a function."""
    for name, tensor_class in TENSOR_CLASSES.items():
        yield name, tensor_class, dict(vars(tensor_class))
    for name, module in list(sys.modules.items()):
        # FastDeploy may put a plain object in place of its op module.
        foreign = issubclass(type(module), ModuleType) and name.split(".")[0] != "paddle_fused"
        if foreign or (name in SWAPS and module):
            # Past __getattribute__, which would load a lazy module.
            yield name, module, dict(object.__getattribute__(module, "__dict__"))


def _bindings_of(ids: Container[int]) -> Iterator[_Binding]:
    for holder_name, holder, members in _holders():
        for name, value in members.items():
            if id(value) in ids:
                yield _Binding(f"{holder_name}.{name}", holder, name, value)


def _replacement(swap: Swap, original: Any) -> Callable[..., Any]:
    """A function of its own, so that `undo` can tell its copies from a user's import of ours."""
    ours, needs_original = swap.ours, swap.needs_original

    @functools.wraps(ours)
    def replacement(*arguments: Any, **named: Any) -> Any:
        declined = needs_original and needs_original(*arguments, **named)
        return (original if declined else ours)(*arguments, **named)

    return opaque(replacement)


class _AfterImport:
    """An import hook that passes the name of each module of `SWAPS` on, once its code has run."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in SWAPS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = (finder for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[str], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module.__name__)


class Installation:
    """What `install` did. As a context manager, it undoes that on exit.

    Attributes:
        replaced: each rebound `module.name`, and what it was, or None if it is new.
            It grows as FastDeploy's modules are imported.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, Any] = {}
        # By the replacement's id. Holding the replacement keeps that id from being reused.
        self._swapped: dict[int, tuple[Any, Any]] = {}
        self._hook = _AfterImport(self._swap_in)

    def undo(self) -> None:
        """Restores the originals, also where a module copied ours after `install`."""
        if self._hook in sys.meta_path:
            sys.meta_path.remove(self._hook)
        for binding in _bindings_of(self._swapped):
            original = self._swapped[id(binding.value)][1]
            if original is not None:
                setattr(binding.holder, binding.name, original)
            elif binding.holder is sys.modules.get(OP_MODULE):  # copies have nothing to go back to
                delattr(binding.holder, binding.name)
        self._swapped.clear()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _swap_in(self, module_name: str) -> None:
        module = sys.modules.get(module_name)
        if module is None:
            return
        replacements = {}
        for swap in SWAPS[module_name]:
            original = vars(module).get(swap.name)
            if id(original) in self._swapped or (original is None and module_name != OP_MODULE):
                continue
            replacement = _replacement(swap, original)
            self._swapped[id(replacement)] = replacement, original
            if original is None:
                self.replaced[f"{module_name}.{swap.name}"] = None
                setattr(module, swap.name, replacement)
            else:
                replacements[id(original)] = replacement

        for binding in _bindings_of(replacements):
            self.replaced[binding.path] = binding.value
            setattr(binding.holder, binding.name, replacements[id(binding.value)])


def install() -> Installation:
    """Swaps our ops in where FastDeploy and Paddle look them up, before or after their import.

    Globals copied by `from ... import` are rebound too, but not references kept in objects or
    closures. Call it in every worker process. A second call returns the installation in force.
    """
    global _current
    if _current._hook not in sys.meta_path:
        _current = Installation()
        sys.meta_path.insert(0, _current._hook)
        for name in SWAPS:
            _current._swap_in(name)
    return _current


_current = Installation()
