"""Rebinds FastDeploy's and Paddle's functions to ours, in modules imported so far and later."""

from __future__ import annotations

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import paddle

from paddle_fused_plugin import logger

from ..releases import OP_MODULE, describe_version
from .import_hook import AfterImport
from .log import Log
from .replacement import make_replacement
from .signatures import StaysTheirs, find_original, is_in_release
from .table import PARTS, SWAPS, Kind, Swap

# Paddle copies its tensor functions into these, as methods.
_TENSOR_CLASSES = {
    "paddle.Tensor": paddle.Tensor,
    "paddle.pir.Value": paddle.pir.Value,
    "paddle.static.Variable": paddle.static.Variable,
}

# Nothing is imported while this is held, so it cannot deadlock with Python's import locks.
_lock = threading.RLock()


class _Binding(NamedTuple):
    path: str
    holder: Any
    name: str
    value: Any


def _holders() -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """The name, self and members of all that may hold a copy of a function."""
    for name, tensor_class in _TENSOR_CLASSES.items():
        yield name, tensor_class, dict(vars(tensor_class))
    for name, module in list(sys.modules.items()):
        # FastDeploy may put a plain object in place of its op module.
        foreign = issubclass(type(module), ModuleType) and name.split(".")[0] != "paddle_fused"
        if foreign or (name in SWAPS and module):
            # Past __getattribute__, which would load a lazy module.
            yield name, module, dict(object.__getattribute__(module, "__dict__"))
        for owner in {
            swap.name.partition(".")[0] for swap in SWAPS.get(name, ()) if "." in swap.name
        }:
            if found := find_original(module, owner):
                yield f"{name}.{owner}", found, dict(vars(found))


def _bindings_of(ids: Container[int]) -> Iterator[_Binding]:
    for holder_name, holder, members in _holders():
        for name, value in members.items():
            if id(value) in ids:
                yield _Binding(f"{holder_name}.{name}", holder, name, value)


def _is_absent(module_name: str) -> bool:
    """Whether an imported package lacks this module. To ask Python would import its parents."""
    package, *path = module_name.split(".")
    roots = find_original(sys.modules.get(package), "__path__") or ()
    places = [Path(root, *path) for root in roots]
    return bool(places) and not any(at.is_dir() or at.with_suffix(".py").exists() for at in places)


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
        self._parts: set[str] = set()
        self._hook, self._log = AfterImport(SWAPS, self._after_import), Log()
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

    def _add(self, parts: Collection[str]) -> None:
        if self._parts.issuperset(parts):
            return
        self._parts.update(parts)
        try:
            for name in SWAPS:
                if not self._hook.awaits(name):
                    self._swap_in(name)
        except BaseException:
            self.undo()
            raise

    def _after_import(self, module_name: str) -> None:
        """A fault of ours must not fail the server's import."""
        try:
            self._swap_in(module_name)
        except Exception:
            logger.warning("could not swap %s, so nothing is swapped", module_name, exc_info=True)
            self.undo()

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
            swaps = [swap for swap in SWAPS[module_name] if swap.part in self._parts]
            if not swaps or not self._is_in_force():  # an import may outlast `undo`
                return
            if module is None:
                if _is_absent(module_name):
                    self._log.say(f"did not find the module {module_name}")
                return
            if module_name == OP_MODULE:
                self._log.say(describe_version())
            earlier = set(self._swapped)
            try:
                outcomes = self._rebind(module_name, module, swaps)
            except BaseException:
                self._restore(self._swapped.keys() - earlier)
                raise
            for outcome, names in outcomes.items():
                self._log.say(f"{outcome} in {module_name}: {', '.join(names)}")

    def _rebind(self, module_name: str, module: Any, swaps: list[Swap]) -> dict[str, list[str]]:
        """Returns the names of the functions, by what became of them."""
        replacements: dict[int, Any] = {}
        replaced: dict[str, Any] = {}
        outcomes = defaultdict(list)
        for swap in swaps:
            original = find_original(module, swap.name)
            if id(original) in self._swapped or id(original) in replacements:
                continue
            is_missing_op = original is None and module_name == OP_MODULE
            if is_missing_op and not is_in_release((module_name, swap.name)):
                continue
            if original is None and swap.kind is not Kind.ADDS:
                outcomes["did not find"].append(swap.name)
                continue
            try:
                ours = make_replacement(module_name, swap, original, self._is_in_force, self._log)
            except StaysTheirs as reason:
                self._log.say(f"{swap.name} stays theirs: {reason}")
                continue
            self._swapped[id(ours)] = ours, original
            if original is None:
                replaced[f"{module_name}.{swap.name}"] = None
                setattr(module, swap.name, ours)
            else:
                replacements[id(original)] = ours
            if swap.kind is not Kind.OBSERVES:
                outcomes["swapped" if original else "added"].append(swap.name)

        for binding in _bindings_of(replacements):
            replaced[binding.path] = binding.value
            setattr(binding.holder, binding.name, replacements[id(binding.value)])
        self.replaced.update(replaced)
        return outcomes


def install(parts: Collection[str] | None = None) -> Installation:
    """Swaps our ops in where FastDeploy and Paddle look them up, before or after their import.

    A call that ours refuses, or would answer differently, goes to the function that it replaced.
    Globals copied by `from ... import` are rebound too, but not references kept in objects or
    closures. Call it in every worker process, before its sampler is built. A second call adds its
    parts to the installation in force, and returns that. If it raises, nothing is swapped.

    Args:
        parts: any of "sampler", "speculative", "moe" and "activation". None is all of them.
    """
    global _current
    chosen = PARTS if parts is None else list(parts)
    if not set(chosen) <= set(PARTS):
        raise ValueError(f"install: parts must be a list of {', '.join(PARTS)}, got {parts!r}")
    with _lock:
        if not _current._is_in_force():
            _current = Installation()
            sys.meta_path.insert(0, _current._hook)
        _current._add(chosen)
        if _current._is_outside_blocks():
            _current._num_users += 1
        return _current


_current = Installation()
