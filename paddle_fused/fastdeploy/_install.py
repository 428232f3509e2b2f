"""Rebinds FastDeploy's and Paddle's functions to ours, in modules imported so far and later."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from ._replacement import make_replacement
from ._swaps import OP_MODULE, SWAPS, TENSOR_CLASSES

# Nothing is imported while this is held, so it cannot deadlock with Python's import locks.
_lock = threading.RLock()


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


class _AfterImport:
    """An import hook that passes the name of each module of `SWAPS` on, once its code has run."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in SWAPS:
            return None
        hooks = list(sys.meta_path)  # another thread may remove this one meanwhile
        later = hooks[hooks.index(self) + 1 :] if self in hooks else []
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
    """What `install` did. As a context manager, it undoes that on exit, unless an earlier call of
    `install`, or one in another thread, still relies on it.

    Attributes:
        replaced: each rebound `module.name`, and what it was, or None if it is new.
            It grows as FastDeploy's modules are imported.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, Any] = {}
        # By the replacement's id. Holding the replacement keeps that id from being reused.
        self._swapped: dict[int, tuple[Any, Any]] = {}
        self._hook = _AfterImport(self._swap_in)
        self._num_users = 0  # calls of `install` outside a `with` block; leaving one ends its call
        self._open_blocks: Counter[int] = Counter()  # by thread

    def undo(self) -> None:
        """Restores the originals, also where a module copied ours after `install`."""
        with _lock:
            if self._is_in_force():
                sys.meta_path.remove(self._hook)
            self._restore(self._swapped)
            self._swapped.clear()

    def __enter__(self) -> Installation:
        with _lock:
            self._open_blocks[threading.get_ident()] += 1
        return self

    def __exit__(self, *error: object) -> None:
        with _lock:
            self._open_blocks[threading.get_ident()] -= 1
            if self._is_outside_blocks():
                self._num_users -= 1
                if self._num_users <= 0:
                    self.undo()

    def _is_in_force(self) -> bool:
        return self._hook in sys.meta_path

    def _is_outside_blocks(self) -> bool:
        return self._open_blocks[threading.get_ident()] <= 0

    def _start(self) -> None:
        try:
            sys.meta_path.insert(0, self._hook)
            for name in SWAPS:
                self._swap_in(name)
        except BaseException:
            self.undo()
            raise

    def _restore(self, replacement_ids: Container[int]) -> None:
        for binding in _bindings_of(replacement_ids):
            original = self._swapped[id(binding.value)][1]
            if original is not None:
                setattr(binding.holder, binding.name, original)
            elif binding.holder is sys.modules.get(OP_MODULE):  # copies have nothing to go back to
                delattr(binding.holder, binding.name)

    def _swap_in(self, module_name: str) -> None:
        """Swaps all of one module's functions, or none."""
        with _lock:
            module = sys.modules.get(module_name)
            if module is None or not self._is_in_force():  # an import may outlast `undo`
                return
            earlier = set(self._swapped)
            try:
                self.replaced.update(self._rebind(module_name, module))
            except BaseException:
                self._restore(self._swapped.keys() - earlier)
                raise

    def _rebind(self, module_name: str, module: Any) -> dict[str, Any]:
        replacements = {}
        replaced: dict[str, Any] = {}
        for swap in SWAPS[module_name]:
            original = vars(module).get(swap.name)
            if id(original) in self._swapped or (original is None and module_name != OP_MODULE):
                continue
            replacement = make_replacement(module_name, swap, original)
            self._swapped[id(replacement)] = replacement, original
            if original is None:
                replaced[f"{module_name}.{swap.name}"] = None
                setattr(module, swap.name, replacement)
            else:
                replacements[id(original)] = replacement

        for binding in _bindings_of(replacements):
            replaced[binding.path] = binding.value
            setattr(binding.holder, binding.name, replacements[id(binding.value)])
        return replaced


def install() -> Installation:
    """Swaps our ops in where FastDeploy and Paddle look them up, before or after their import.

    A call that ours refuses, or would answer differently, goes to the function that it replaced.
    Globals copied by `from ... import` are rebound too, but not references kept in objects or
    closures. Call it in every worker process. A second call returns the installation in force,
    once that is complete. If it raises, nothing is swapped.
    """
    global _current
    with _lock:
        if not _current._is_in_force():
            _current = Installation()
            _current._start()
        if _current._is_outside_blocks():
            _current._num_users += 1
        return _current


_current = Installation()
