"""Rebinds FastDeploy's and Paddle's functions to ours, in modules imported so far and later."""

from __future__ import annotations

import functools
import sys
import threading
from collections import defaultdict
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
from .table import SWAPS, Kind, Swap, parts_named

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


class _Claim(NamedTuple):
    """What one call of `install` relies on."""

    parts: Collection[str]
    opens_block: bool = False


class _Swapped(NamedTuple):
    ours: Any
    original: Any
    part: str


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
    """What `install` did. As a context manager, it undoes on exit the parts that this call of
    `install` asked for, unless an earlier call, or one in another thread, still relies on them.

    Attributes:
        replaced: each rebound `module.name`, and what it was, or None if it is new.
            It grows as FastDeploy's modules are imported.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, Any] = {}
        # By the replacement's id. Holding the replacement keeps that id from being reused.
        self._swapped: dict[int, _Swapped] = {}
        self._parts: set[str] = set()
        self._hook, self._log = AfterImport(SWAPS, self._after_import), Log()
        self._claims: defaultdict[int, list[_Claim]] = defaultdict(list)  # by thread, oldest first

    def undo(self) -> None:
        """Restores the originals, also where a module copied ours after `install`."""
        with _lock:
            if self._is_in_force():
                sys.meta_path.remove(self._hook)
            self._restore(self._swapped)
            self._swapped.clear()

    def __enter__(self) -> Installation:
        with _lock:
            claims = self._claims[threading.get_ident()]
            parts = claims.pop().parts if claims and not claims[-1].opens_block else ()
            claims.append(_Claim(parts, opens_block=True))
        return self

    def __exit__(self, *error: object) -> None:
        with _lock:
            claims = self._claims[threading.get_ident()]
            while claims and not claims.pop().opens_block:  # calls inside the block end with it
                pass
            left = [claim for each in self._claims.values() for claim in each]
            if left:
                self._keep_only({part for claim in left for part in claim.parts})
            else:
                self.undo()

    def _is_in_force(self, part: str | None = None) -> bool:
        return self._hook in sys.meta_path and (part is None or part in self._parts)

    def _keep_only(self, parts: set[str]) -> None:
        self._parts &= parts
        ended = {key for key, swapped in self._swapped.items() if swapped.part not in parts}
        for binding in _bindings_of(ended):
            self.replaced.pop(binding.path, None)
        self._restore(ended)
        for key in ended:
            del self._swapped[key]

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
            original = self._swapped[id(binding.value)].original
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
            is_in_force = functools.partial(self._is_in_force, swap.part)
            try:
                ours = make_replacement(module_name, swap, original, is_in_force, self._log)
            except StaysTheirs as reason:
                self._log.say(f"{swap.name} stays theirs: {reason}")
                continue
            self._swapped[id(ours)] = _Swapped(ours, original, swap.part)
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
        parts: any of "sampler", "speculative", "moe" and "activation", or "default" for those
            four, as is None. "sharded" is "sampler" without the gather of the logits.
    """
    global _current
    chosen = parts_named(parts)
    with _lock:
        if not _current._is_in_force():
            _current = Installation()
            sys.meta_path.insert(0, _current._hook)
        _current._add(chosen)
        _current._claims[threading.get_ident()].append(_Claim(chosen))
        return _current


_current = Installation()
