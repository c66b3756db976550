"""The globals that the user's code reads, as the caller has them.

A rank imports the user's modules anew. Left alone, it would draw another `TARGET = torch.randn(8)`
and miss a flag that a test has patched, and so train something else than the reference.
"""

import argparse
import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from gradparity._launch.sources import is_users, module_of

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype)
_STATEFUL = (torch.Tensor, torch.nn.Module, torch.Generator)
_DEEPEST = 6


class Global(NamedTuple):
    module: str
    name: str
    value: Any

    def adopt(self) -> None:
        """On a rank. An equal value stays, since other objects of the module may hold it too."""
        namespace = vars(import_module(self.module))
        if not _is_same(namespace.get(self.name, self), self.value):
            namespace[self.name] = self.value


def globals_read_by(code: Iterable[object]) -> Iterator[Global]:
    """Follows the functions and classes in `code` through all of the user's modules."""
    pending, seen, found = list(code), set(), set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        pending += _parts(value)
        for module, name in _references(value) if isinstance(value, FunctionType) else ():
            if (module.__name__, name) not in found:
                found.add((module.__name__, name))
                pending.append(held := vars(module)[name])
                if _is_data(held, module) and not _reads_its_rank(module):
                    yield Global(module.__name__, name, held)


def _references(function: FunctionType) -> Iterator[tuple[ModuleType, str]]:
    """The function's globals, and the attributes that it takes from the user's other modules."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    if home is None or vars(home) is not function.__globals__ or not is_users(home):
        return
    names, modules = sorted(_names_in(function.__code__)), [home]
    for module in modules:
        for name in (n for n in names if n in vars(module) and not n.startswith("__")):
            held = vars(module)[name]
            if type(held) is not ModuleType:
                yield module, name
            elif is_users(held) and held not in modules:
                modules.append(held)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _parts(value: Any) -> list[object]:
    """The code that calling `value` may lead to. By type, since isinstance() wakes lazy proxies."""
    kind = type(value)
    if issubclass(kind, type):
        home = module_of(value)
        return [*value.__bases__, *vars(value).values()] if home and is_users(home) else []
    if kind is FunctionType:
        return [inspect.unwrap(value)]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    return [value.fget] if kind is property else [kind]


def _is_data(value: Any, home: ModuleType, depth: int = 0) -> bool:
    """Other objects, such as loggers and registered operators, mean nothing as a copy."""
    kind = type(value)
    if issubclass(kind, (*_PLAIN, *_STATEFUL)) or kind.__module__ == "numpy":
        return True
    if kind is FunctionType:
        return depth == 0 and value.__module__ != home.__name__  # It may have been patched in.
    if kind in (list, tuple, set, frozenset):
        members = list(value)
    elif kind is dict:
        members = [*value, *value.values()]
    elif kind in (SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(kind):
        members = list(getattr(value, "__dict__", {}).values())
    else:
        return False
    return depth < _DEEPEST and all(_is_data(member, home, depth + 1) for member in members)


def _reads_its_rank(module: ModuleType) -> bool:
    """Then its globals may rightly differ between processes, as `os.environ["RANK"]` does."""
    try:
        source = Path(str(module.__file__)).read_bytes()
    except OSError:
        return False
    quoted = (name + quote for name in (b"RANK", b"WORLD_SIZE") for quote in (b'"', b"'"))
    return any(name in source for name in quoted)


def _is_same(own: Any, sent: Any) -> bool:
    if type(own) is not type(sent):
        return False
    if type(own) in (list, tuple):
        return len(own) == len(sent) and all(map(_is_same, own, sent))
    if type(own) is dict:
        return _is_same(list(own.items()), list(sent.items()))
    return own is sent or (isinstance(own, (*_PLAIN, set, frozenset)) and own == sent)
