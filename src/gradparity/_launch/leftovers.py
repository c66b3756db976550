"""What a program leaves behind in a rank: open files, and state that rules out keeping the rank."""

from __future__ import annotations

import gc
import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradparity._launch import compat
from gradparity._launch.pickling import is_users

# Each of NCCL's groups holds memory on the GPU, and nobody destroys those of an earlier check.
_MOST_GROUPS = 24
_ABSENT = object()
_ARCHIVES = ("gzip", "bz2", "lzma", "zipfile", "tarfile", "compression")
_PLAIN_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def finish_open_files() -> None:
    """A rank is killed and never exits, so nothing else would write what its files still buffer."""
    objects = gc.get_objects()
    kinds = set(map(type, objects))
    archives = {k for k in kinds if str(k.__module__).partition(".")[0] in _ARCHIVES}
    wanted = archives.union(_PLAIN_FILES)
    found = [each for each in objects if type(each) in wanted]
    plain = [sys.stdout, sys.stderr, *(each for each in found if type(each) in _PLAIN_FILES)]
    # An archive gets its last block by being closed, and may lie under one file and over another.
    closings = [getattr(each, "close", None) for each in found if type(each) in archives]
    flushes = [getattr(each, "flush", None) for each in plain]
    for finish in filter(None, [*flushes, *closings, *flushes]):
        with suppress(OSError, ValueError):  # It was closed before.
            finish()


class _Copy(NamedTuple):
    """Of the namespace of a module, a class or an object, or of a table in one."""

    name: str
    live: Any
    content: Any
    owner: Any = None
    """`None` for a table."""

    @classmethod
    def of(cls, name: str, live: Any, owner: Any = None) -> _Copy:
        content = dict(dict.items(live)) if issubclass(type(live), dict) else live.copy()
        return cls(name, live, content, owner)

    @property
    def key(self) -> int:
        return id(self.live if self.owner is None else self.owner)

    def is_unchanged(self) -> bool:
        """One pass in C, which asks `==` only of values that are no longer the same object."""
        try:
            return bool(self.content == self.live)
        except Exception:  # as a tensor's does
            return False


@dataclass
class Leftovers:
    """Keeps a copy of the state of every module, to see what a check has changed.

    Whatever is not known to be harmless retires the rank, since the next check might pass by it.
    """

    _copies: dict[int, _Copy] = field(default_factory=dict)
    _modules: set[str] = field(default_factory=set)
    _ignored: set[int] = field(default_factory=set)
    _hooks: object = None
    _group: object = None
    _patch: str | None = None

    def before_check(self) -> None:
        """Called once a check's functions are loaded. Their imports may set values, but no code."""
        if self._hooks is None:
            self._hooks = compat.global_hooks()
            self._group = dist.group.WORLD
        modules = sys.modules.copy()
        new = modules.keys() - self._modules
        if new:
            self._patch = self._patch or self._find_change(only_code=True)
        for name, module in modules.items():
            # By type, since isinstance() would wake lazy proxies.
            is_module = issubclass(type(module), ModuleType) and "__name__" in vars(module)
            if is_module and (name in new or is_users(module)):
                self._add_copies(module)
        self._modules = set(modules)

    def find(self) -> str | None:
        """What was left, in words."""
        if dist.group.WORLD is not self._group or compat.count_groups() > _MOST_GROUPS:
            return "process groups"
        if compat.global_hooks() != self._hooks or not torch.is_grad_enabled():
            return "a global hook or mode"
        if compat.has_compiled():
            return "compiled code"
        if any(not t.daemon for t in threading.enumerate() if t is not threading.main_thread()):
            return "a thread"
        # There is no copy of how its import left it. The fork server may import it next time.
        if imported := sys.modules.keys() - self._modules:
            return f"an import of {min(imported)}"
        return self._patch or self._find_change(only_code=False)

    def _add_copies(self, module: ModuleType) -> None:
        for copy in _copies_of(module):
            # By identity, since other modules import a table under names of their own.
            if copy.owner is None and copy.name.startswith(compat.BOOKKEEPING):
                self._ignored.add(copy.key)
                self._copies.pop(copy.key, None)
            elif copy.key not in self._ignored:
                self._copies[copy.key] = copy

    def _find_change(self, only_code: bool) -> str | None:
        found = None
        for copy in list(filterfalse(_Copy.is_unchanged, self._copies.values())):
            if copy.owner is None and not only_code:
                found = copy.name
            elif copy.owner is not None:
                for name in copy.content.keys() | copy.live.keys():
                    if _is_change(copy, name, only_code):
                        found = f"{copy.name}.{name}"
            self._copies[copy.key] = _Copy.of(copy.name, copy.live, copy.owner)
        return found and f"a change of {found}"


def _copies_of(module: ModuleType) -> Iterator[_Copy]:
    if module.__name__.partition(".")[0] in ("gradparity", "warnings"):
        return
    is_standard = module.__name__.partition(".")[0] in sys.stdlib_module_names
    namespaces: dict[str, tuple[Any, Any]] = {module.__name__: (module, vars(module))}
    for name, value in tuple(vars(module).items()):
        path = f"{module.__name__}.{name}"
        if issubclass(type(value), type):
            if vars(value).get("__module__") == module.__name__:
                namespaces[path] = value, vars(value)
        elif not is_standard and not name.startswith("__") and _holds_settings(value):
            with suppress(AttributeError):
                namespaces[path] = value, object.__getattribute__(value, "__dict__")
    for path, (owner, namespace) in namespaces.items():
        yield _Copy.of(path, namespace, owner)
        if is_standard:  # Its tables are caches.
            continue
        for name, value in tuple(namespace.items()):
            is_table = issubclass(type(value), dict) or type(value) in (list, set)
            if is_table and not str(name).startswith("__"):
                yield _Copy.of(f"{path}.{name}", value)


def _holds_settings(value: Any) -> bool:
    if value is os.environ:  # Each check sets it anew, under whatever name a module has it.
        return False
    return not callable(value) and not issubclass(type(value), ModuleType | logging.Logger)


def _is_change(copy: _Copy, name: str, only_code: bool) -> bool:
    old = copy.content.get(name, _ABSENT)
    new = copy.live.get(name, _ABSENT)
    if old is _ABSENT and isinstance(copy.owner, type):
        bases = copy.owner.__mro__[1:]
        old = next((vars(base)[name] for base in bases if name in vars(base)), old)
    if old is new or name.startswith("__annotat"):
        return False
    if type(new) is FunctionType and getattr(new, "hooked", False):  # torch's own, on an optimizer
        return False
    if callable(old) or type(old) in (staticmethod, classmethod, property):
        return True
    is_bookkeeping = name.startswith("__") or f"{copy.name}.{name}".startswith(compat.BOOKKEEPING)
    return not only_code and not is_bookkeeping
