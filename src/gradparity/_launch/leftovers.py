"""Tells whether a check has left something behind in a rank, which must then not be used again."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from gradparity._launch import compat
from gradparity._launch.pickling import is_users, module_of

# Each of NCCL's groups holds memory on the GPU, and nobody destroys those of an earlier check.
_MOST_GROUPS = 24
_ABSENT = object()


@dataclass
class Leftovers:
    """Keeps a copy of the namespace of every module and class, to see which code was replaced."""

    _copies: dict[int, tuple[Any, Mapping[str, Any], dict[str, Any]]] = field(default_factory=dict)
    _modules: set[str] = field(default_factory=lambda: {"warnings"})
    """Those that have been looked at. The rank itself diverts warnings, and puts them back."""
    _hooks: object = None
    _group: object = None

    def before_check(self) -> None:
        if self._hooks is None:
            self._hooks, self._group = compat.global_hooks(), dist.group.WORLD
        self._copy_new_modules()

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
        for key, (owner, namespace, copy) in self._copies.items():
            if not _is_equal(namespace, copy):
                present = dict(namespace)
                for name in present.keys() | copy.keys():
                    if _is_patch(owner, name, copy.get(name, _ABSENT), present.get(name, _ABSENT)):
                        return f"a patch of {owner.__name__}.{name}"
                self._copies[key] = owner, namespace, present
        # What was imported during the check has no copy, but the user's code does not belong in it.
        for owner in self._copy_new_modules():
            for name, value in () if _is_of_the_user(owner) else tuple(vars(owner).items()):
                if type(value) is FunctionType and _is_of_the_user(value):
                    return f"a patch of {owner.__name__}.{name}"
        return None

    def _copy_new_modules(self) -> list[Any]:
        modules = sys.modules.copy()
        new = [modules[name] for name in modules.keys() - self._modules]
        self._modules.update(modules)
        owners = [owner for module in new for owner in _with_classes(module)]
        for owner in owners:
            self._copies[id(owner)] = owner, vars(owner), dict(vars(owner))
        return owners


def _with_classes(module: Any) -> Iterator[Any]:
    # By type, since isinstance() would wake lazy proxies.
    if issubclass(type(module), ModuleType) and "__name__" in vars(module):
        yield module
        for value in tuple(vars(module).values()):
            if issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
                yield value


def _is_equal(namespace: Mapping[str, Any], copy: dict[str, Any]) -> bool:
    """One pass in C, which asks `==` only of values that are no longer the same object."""
    try:
        return bool(namespace == copy)
    except Exception:  # as a tensor's does
        return False


def _is_patch(owner: Any, name: str, old: Any, new: Any) -> bool:
    """Caches and lazy imports come and go. Code that has taken the place of other code stays."""
    if old is _ABSENT and isinstance(owner, type):
        old = next((vars(base)[name] for base in owner.__mro__[1:] if name in vars(base)), old)
    if old is new or name.startswith("__annotat"):
        return False
    if type(new) is FunctionType and getattr(new, "hooked", False):  # torch's own, on an optimizer
        return False
    return callable(old) or type(old) in (staticmethod, classmethod, property)


def _is_of_the_user(code: Any) -> bool:
    home = module_of(code)
    if home is None:  # A function that was sent by value.
        return (
            type(code) is FunctionType
            and "__spec__" not in code.__globals__
            and "__package__" in code.__globals__
        )
    return home.__name__ == "__main__" or is_users(home)
