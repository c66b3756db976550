"""Gives the user's own modules, as a rank imports them, the state that they have in the caller.

Left alone, a rank would draw another `TARGET = torch.randn(8)` and miss a flag or a method that a
test has patched, and so train something else than the reference.

The caller lists the *entries* of each module: its globals, and what lies in its classes, tables and
objects. A rank that has imported the module compares each with its own. It keeps what is the same,
replaces what differs, and reports what it cannot replace.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import inspect
import os
import pickle
import signal
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from gradparity._errors import WorkerError
from gradparity._launch.isolation import watching_environment
from gradparity._launch.pickling import (
    SourceFiles,
    dumps,
    is_users,
    loads,
    module_of,
    reachable_modules,
)

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, PurePath)
_STATEFUL = (torch.Tensor, torch.nn.Module, torch.Generator)
_METHODS = (staticmethod, classmethod, property)
_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType, functools.partial, *_METHODS)
_DEEPEST_DATA = 6
_DEEPEST_ENTRY = 4
_REIMPORT_SECONDS = 60
_ABSENT = object()

Path = tuple[Any, ...]
"""The names, keys and indices that lead from a module to an entry."""


class ModuleState(NamedTuple):
    data: bytes
    """A pickled `{path: value}` of numbers, tensors, models and the like."""
    outlines: dict[Path, Any]
    """What identifies each other entry, such as a function's name and line."""
    replacements: dict[Path, bytes]
    """Those of the other entries that a rank could not find by name, pickled."""
    unsent: list[Path]
    is_reachable: bool
    used: set[str]
    """The globals that are worth a note if they cannot be sent."""


# The caller's side.

_not_users: dict[str, ModuleType] = {}


def capture_modules(
    code: Sequence[object], sources: SourceFiles, timeout: float
) -> dict[str, bytes]:
    """The pickled `ModuleState` of the user's modules, by name.

    Those that `code` does not lead to may still be imported inside a function. They go without
    their tensors, which could be a data set that this check has no use for.
    """
    deadline = time.monotonic() + timeout
    reachable = {module.__name__ for module in reachable_modules(code)}
    entries = {}
    for name, module in _users_modules():
        is_other_test_file = name not in reachable and "@pytest_ar" in vars(module)
        if not is_other_test_file:
            entries[name] = list(_entries(module, (), module))
    used = _names_used(code, (entry for listed in entries.values() for entry in listed))
    states = {}
    for name, listed in entries.items():
        if time.monotonic() > deadline:
            raise _too_many_modules(entries, timeout)
        states[name] = pickle.dumps(_capture(listed, sources, name in reachable, used))
    return states


def _too_many_modules(names: Iterable[str], timeout: float) -> WorkerError:
    packages = Counter(name.partition(".")[0] for name in names)
    largest = ", ".join(f"{name} ({count})" for name, count in packages.most_common(3))
    return WorkerError(
        f"Timed out: after {timeout:g} s, the state of your modules was still being prepared for "
        f"the ranks. Most of them are in {largest}. A package that is installed with pip is not "
        "sent, so install those that you do not patch, or raise Options(timeout=...)."
    )


def _users_modules() -> list[tuple[str, ModuleType]]:
    """In the order of their import. Only a module that is new since the last check is looked at."""
    found = []
    for name, module in sys.modules.copy().items():
        if _not_users.get(name) is module or type(module) is not ModuleType:
            continue
        if not is_users(module):
            _not_users[name] = module
        elif module.__name__ == name:
            found.append((name, module))
    return found


def _names_used(code: Iterable[object], entries: Iterable[tuple[Path, Any]]) -> set[str]:
    """The globals that `code` can come to. Only the note on what was not sent goes by this."""
    under: dict[str, list[Any]] = {}
    for path, value in entries:
        under.setdefault(path[0], []).append(value)
    used: set[str] = set()
    pending = list(code)
    while pending:
        value = _function_of(pending.pop())
        kind = type(value)
        names: Iterable[str] = (value.__name__ if issubclass(kind, type) else kind.__name__,)
        if kind is FunctionType:
            pending += [value.__code__, *filter(None, [vars(value).get("__wrapped__")])]
        elif kind is functools.partial:
            pending += [value.func, *value.args, *value.keywords.values()]
        elif kind is CodeType:
            pending += [each for each in value.co_consts if type(each) is CodeType]
            names = *value.co_names, *(each for each in value.co_consts if type(each) is str)
        for name in set(names) - used:
            used.add(name)
            pending += under.get(name, ())
    return used


def _capture(
    entries: Sequence[tuple[Path, Any]], sources: SourceFiles, with_tensors: bool, used: set[str]
) -> ModuleState:
    data = {}
    outlines = {}
    replacements = {}
    unsent = []
    used = used.intersection(path[0] for path, _ in entries)
    for path, value in entries:
        if _is_data(value, stateful=with_tensors):
            data[path] = value
        elif not with_tensors and _is_data(value):
            unsent.append(path)
        else:
            outlines[path] = _outline(value)
            if _was_made_later(value, sources):
                with suppress(Exception):  # The rank reports it, if its own differs.
                    replacements[path] = dumps(value, sources)
    try:
        return ModuleState(dumps(data, sources), outlines, replacements, unsent, with_tensors, used)
    except Exception:
        unsent += [path for path, value in data.items() if not _pickles(value, sources)]
    data = {path: value for path, value in data.items() if path not in unsent}
    return ModuleState(dumps(data, sources), outlines, replacements, unsent, with_tensors, used)


def _entries(owner: Any, at: Path, home: ModuleType) -> Iterator[tuple[Path, Any]]:
    """Parents come before their members."""
    for key, value in _members(owner):
        path = (*at, key)
        kind = type(value)
        if kind is ModuleType and value.__name__ == f"{home.__name__}.{key}":
            continue  # A package's submodule, which a rank imports only if it needs it.
        yield path, value
        if issubclass(kind, type):
            is_defined_here = (value.__module__, value.__name__) == (home.__name__, key)
            goes_on = is_defined_here and not issubclass(value, enum.Enum)
        else:
            goes_on = not issubclass(kind, _CODE) and not _is_data(value)
        if goes_on and len(path) < _DEEPEST_ENTRY:
            yield from _entries(value, path, home)


def _members(owner: Any) -> list[tuple[Any, Any]]:
    kind = type(owner)
    if kind in (list, tuple):
        return list(enumerate(owner))
    if issubclass(kind, dict):
        return [(key, value) for key, value in dict.items(owner) if type(key) in (str, int)]
    members = list(_namespace(owner).items())
    if issubclass(kind, type | ModuleType):
        # Python, pytest and Dynamo keep their own records here.
        return [
            (name, value)
            for name, value in members
            if name.isidentifier()
            and (not name.startswith("__") or _is_special_method(name, value))
            if not name.startswith("__annotate") and not _is_inherited_step(owner, name, value)
        ]
    home = module_of(kind)
    if (home and is_users(home)) or kind in (SimpleNamespace, argparse.Namespace):
        return members
    # Of another package's object, such as a model's config, only the settings are the user's.
    return [
        (name, value)
        for name, value in members
        if not name.startswith("_") and _is_data(value, stateful=False)
    ]


def _is_special_method(name: str, value: Any) -> bool:
    return name.endswith("__") and type(value) is FunctionType


def _is_inherited_step(owner: Any, name: str, value: Any) -> bool:
    """Making an optimizer gives its class a wrapped `step`, also where it had none of its own."""
    if name != "step" or not isinstance(owner, type) or not getattr(value, "hooked", False):
        return False
    inherited = (vars(base).get(name) for base in owner.__mro__[1:])
    return any(inspect.unwrap(value) is inspect.unwrap(step) for step in inherited if step)


def _namespace(owner: Any) -> Mapping[str, Any]:
    if issubclass(type(owner), type):
        return vars(owner)  # type: ignore[no-any-return]
    try:  # Not through getattr(), which would wake lazy proxies.
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _is_data(value: Any, depth: int = 0, stateful: bool = True) -> bool:
    """Other objects, such as loggers and registered operators, mean nothing as a copy."""
    kind = type(value)
    if issubclass(kind, (*_PLAIN, enum.Enum)):
        return True
    if issubclass(kind, _STATEFUL) or kind.__module__ == "numpy":
        return stateful
    if kind in (list, tuple, set, frozenset):
        members = list(value)
    elif kind is dict:
        members = [*value, *value.values()]
    elif kind in (SimpleNamespace, argparse.Namespace) or dataclasses.is_dataclass(kind):
        slots = getattr(kind, "__slots__", ())
        members = [*_namespace(value).values(), *(getattr(value, name, None) for name in slots)]
    else:
        return False
    return depth < _DEEPEST_DATA and all(_is_data(each, depth + 1, stateful) for each in members)


def _outline(value: Any) -> Any:
    """Equal in two processes if neither has patched the value. It starts with a name, if any."""
    kind = type(value)
    if kind in _METHODS:
        return None, kind.__name__, _outline(_function_of(value))
    if kind is functools.partial:
        return None, _outline(value.func), _settings([*value.args, *value.keywords.values()])
    if kind is FunctionType and getattr(value, "hooked", False) and hasattr(value, "__wrapped__"):
        return _outline(value.__wrapped__)  # torch wraps an optimizer's step when one is made.
    if kind is FunctionType:
        place = os.path.basename(value.__code__.co_filename), value.__code__.co_firstlineno
        bound = list(value.__defaults__ or ())
        for cell in value.__closure__ or ():  # Two results of one factory differ only in these.
            with suppress(ValueError):
                bound.append(cell.cell_contents)
        return (value.__module__, value.__qualname__), place, _settings(bound)
    if issubclass(kind, ModuleType):
        return ((value.__name__, ""),)
    if issubclass(kind, type | BuiltinFunctionType):
        return ((value.__module__, value.__qualname__ if kind is type else value.__name__),)
    return None, kind.__qualname__, len(value) if kind in (list, tuple) else None


def _settings(values: Iterable[Any]) -> list[str]:
    return [repr(value) for value in values if type(value) in _PLAIN]


def _function_of(value: Any) -> Any:
    if type(value) not in _METHODS:
        return value
    return value.fget if type(value) is property else value.__func__


def _was_made_later(value: Any, sources: SourceFiles) -> bool:
    """Whether it is code that a rank may not find under its name, as a test's own function is."""
    function = _function_of(value)
    if type(function) is functools.partial:
        return True
    if not issubclass(type(function), type | FunctionType):
        return False
    home = module_of(function)
    is_named = "<" not in function.__qualname__ and function is value
    if home is None or home.__name__ == "__main__":
        return True
    return is_users(home) and (not is_named or sources.differs_on_ranks(home))


def _pickles(value: object, sources: SourceFiles) -> bool:
    try:
        dumps(value, sources)
    except Exception:
        return False
    return True


# The rank's side.


@dataclasses.dataclass(eq=False)
class ModuleAdopter:
    """An import hook, so that a module that is imported inside a function gets its state too."""

    states: dict[str, bytes]
    callers_variables: Mapping[str, str | None]
    """The variables that the launcher has set for this rank, as they are in the caller."""
    report: Callable[[str], None]
    """Takes the name of an entry that is not as it is in the caller."""
    has_patched: bool = False
    """Whether it has changed a module in a way that the state of a later check would not undo."""
    _imported: list[ModuleType] = dataclasses.field(default_factory=list)
    _depth: int = 0
    _read_rank: bool = False

    def install(self) -> None:
        """A rank that was kept has imported some modules already."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in [name for name in self.states if name in sys.modules]:
            self._adopt(sys.modules[name], was_imported_earlier=True)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self.states:
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and type(spec.loader) is SourceFileLoader:
            run = spec.loader.exec_module
            spec.loader.exec_module = functools.partial(self._import, run)  # type: ignore
        return spec

    def _import(self, run: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._depth += 1
        try:
            with watching_environment(self._note_variable):
                run(module)
        finally:
            self._depth -= 1
        self._imported.append(module)
        # In the caller too, the patches came after all the imports.
        while self._depth == 0 and self._imported:
            self._adopt(self._imported.pop(0))

    def _note_variable(self, name: str, is_write: bool) -> None:
        self._read_rank |= name in self.callers_variables

    def _adopt(self, module: ModuleType, was_imported_earlier: bool = False) -> None:
        if (pickled := self.states.pop(module.__name__, None)) is None:
            return
        state: ModuleState = pickle.loads(pickled)
        missed = list(state.unsent) if state.is_reachable or not was_imported_earlier else []
        for path, outline in state.outlines.items():
            imported = _find(module, path)
            if imported is _ABSENT or _outline(imported) != outline:
                replacement = _rebuild(outline, state.replacements.get(path))
                if replacement is _ABSENT or not _put(module, path, replacement):
                    missed.append(path)
                else:
                    self.has_patched = True
        try:
            data: dict[Path, Any] = loads(state.data)
        except Exception:  # It holds an object of a class that cannot be had here.
            data = {}
            missed = [*missed, ("*",)]
        changed = {p: value for p, value in data.items() if not _is_same(_find(module, p), value)}
        self.has_patched |= any(_find(module, path) is _ABSENT for path in changed)
        if changed and self._read_rank:
            by_rank = self._set_by_rank(module.__name__, changed)
            changed = {path: value for path, value in changed.items() if path not in by_rank}
            missed += [path for path, is_sure in by_rank.items() if not is_sure]
        missed += [path for path, value in changed.items() if not _put(module, path, value)]
        for path in missed:
            is_within_another = any(path[:length] in missed for length in range(1, len(path)))
            if path[0] in (*state.used, "*") and not is_within_another:
                self.report(".".join(map(str, (module.__name__, *path))))

    def _set_by_rank(self, name: str, changed: Mapping[Path, Any]) -> dict[Path, bool]:
        """The entries that differ only since this is a rank, each with whether that is certain.

        `RANK = os.environ.get("RANK")` must stay the rank's own, and a patched flag beside it must
        not. A fork tells them apart: it imports the module again, with the caller's variables.
        """
        plain = [path for path, value in changed.items() if _is_data(value, stateful=False)]
        if not plain:
            return {}
        ours, theirs = os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of a fork beside threads
            pid = os.fork()
        if pid == 0:
            try:
                module = self._import_as_caller(name)
                os.write(theirs, bytes(_is_same(_find(module, p), changed[p]) for p in plain))
            finally:
                os._exit(0)
        os.close(theirs)
        with open(ours, "rb") as answer:
            unpatched = answer.read()
        os.waitpid(pid, 0)
        if not unpatched:
            return dict.fromkeys(plain, False)
        return {path: True for path, is_same in zip(plain, unpatched, strict=True) if is_same}

    def _import_as_caller(self, name: str) -> ModuleType:
        signal.alarm(_REIMPORT_SECONDS)
        torch.set_num_threads(1)  # The pool's threads are not in a fork.
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.meta_path.remove(self)
        for variable, value in self.callers_variables.items():
            os.environ.pop(variable, None)
            os.environ.update({} if value is None else {variable: value})
        for key, module in sys.modules.copy().items():
            if type(module) is ModuleType and is_users(module):
                del sys.modules[key]
        return import_module(name)


def _find(owner: Any, path: Path) -> Any:
    for key in path:
        if issubclass(type(owner), dict):
            owner = dict.get(owner, key, _ABSENT)
        elif type(owner) in (list, tuple):
            owner = owner[key] if key in range(len(owner)) else _ABSENT
        else:
            owner = _namespace(owner).get(key, _ABSENT)
    return owner


def _put(module: ModuleType, path: Path, value: Any) -> bool:
    owner = _find(module, path[:-1])
    try:
        if isinstance(owner, type):
            setattr(owner, path[-1], value)
        else:
            holder: Any = owner if isinstance(owner, dict | list | tuple) else vars(owner)
            holder[path[-1]] = value
    except (TypeError, AttributeError, IndexError):
        return False
    return True


def _rebuild(outline: Any, pickled: bytes | None) -> Any:
    """The caller's value, from its pickle or by its name. Otherwise `_ABSENT`."""
    with suppress(Exception):
        if pickled is not None:
            found = loads(pickled)
        else:
            module, name = outline[0]
            found = functools.reduce(getattr, filter(None, name.split(".")), import_module(module))
        if _outline(found) == outline:
            return found
    return _ABSENT


def _is_same(imported: Any, sent: Any) -> bool:
    """An equal value stays, since other objects of the module may hold it too."""
    if type(imported) is not type(sent):
        return False
    if type(imported) in (list, tuple):
        return len(imported) == len(sent) and all(map(_is_same, imported, sent))
    if type(imported) is dict:
        return _is_same(list(imported.items()), list(sent.items()))
    if isinstance(imported, (*_PLAIN, set, frozenset)):
        return imported is sent or imported == sent or repr(imported) == repr(sent) == "nan"
    is_record = _is_data(imported, stateful=False) and bool(_namespace(imported))
    return imported is sent or (is_record and _is_same(vars(imported), vars(sent)))
