"""Pickles the user's callables so that the ranks run the code that the caller has loaded."""

from __future__ import annotations

import functools
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Mapping
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

from gradparity._launch.module_data import Global, globals_read_by
from gradparity._launch.sources import Sources, module_of

# cloudpickle's list of the modules that go by value is global.
_by_value_lock = threading.RLock()

_CACHED_FUNCTION = type(functools.cache(print))

# The classes in the arguments, by their id in the caller. A class that came back by value would
# overwrite the methods of the caller's own with copies that no longer see their module's globals.
_lent: WeakValueDictionary[int, type] = WeakValueDictionary()
_borrowed: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the code that a rank could not import, or would import in another version."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.classes: dict[int, type] = {}
        self.code: list[object] = []
        self.sources = Sources()
        self._registered: list[ModuleType] = []

    def dump(self, value: object) -> None:
        with _by_value_lock:
            try:
                super().dump(value)
            finally:
                while self._registered:
                    cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            # cloudpickle drops the file name, without which a rank's traceback has no source.
            return marshal.loads, (marshal.dumps(value),)
        if _is_special_module(value):
            return import_module, (value.__name__,)
        if type(value) is _CACHED_FUNCTION and self._cannot_be_imported(value):
            return _cache, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, type):
            if value in _borrowed:
                return _find_lent, (_borrowed[value],)
            self.classes[id(value)] = value
        if isinstance(value, type | FunctionType | ModuleType):
            self.code.append(value)
            self._choose_route(module_of(value))
        return super().reducer_override(value)

    def _cannot_be_imported(self, function: Any) -> bool:
        module = module_of(function)
        if module is None or module.__name__ == "__main__":
            return True
        is_local = "<" in getattr(function, "__qualname__", "<")
        return is_local or self.sources.differs_on_ranks(module)

    def _choose_route(self, module: ModuleType | None) -> None:
        if module is None or sys.modules.get(module.__name__) is not module:
            return
        if module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if self.sources.differs_on_ranks(module):
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)


def dump_arguments(arguments: Mapping[str, Any]) -> bytes:
    """One pickle for each argument, so that an error can name it.

    They share one memo, so an object that two arguments close over is one object on the ranks too.
    """
    __tracebackhide__ = True
    file = io.BytesIO()
    pickler = CodePickler(file)
    pickler.dump(list(arguments))
    for name, value in arguments.items():
        try:
            pickler.dump(value)
        except Exception as error:
            raise unpicklable(name, error) from None
    pickler.dump(_globals_to_send(pickler))
    lent = {key: kind for key, kind in pickler.classes.items() if kind.__module__ != "builtins"}
    _lent.update(lent)
    pickler.dump(lent)
    return file.getvalue()


def load_arguments(data: bytes) -> dict[str, Any]:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    arguments = {}
    for name in unpickler.load():
        try:
            arguments[name] = unpickler.load()
        except Exception as error:
            raise RuntimeError(
                f"{name} could not be rebuilt on the rank. Whatever it refers to must be "
                "importable in a new process, or be created inside the function."
            ) from error
    for entry in unpickler.load():
        entry.adopt()
    for key, kind in unpickler.load().items():
        _lent[key], _borrowed[kind] = kind, key
    return arguments


def _globals_to_send(pickler: CodePickler) -> list[Global]:
    """Those of the modules that the ranks import. Code that goes by value brings its own."""
    return [
        entry
        for entry in globals_read_by(pickler.code)
        if not pickler.sources.differs_on_ranks(sys.modules[entry.module]) and _pickles(entry)
    ]


def _pickles(value: object) -> bool:
    try:
        CodePickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def _cache(function: Any, parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _find_lent(key: int) -> type:
    return _lent[key]


def unpicklable(argument: str, error: Exception) -> TypeError:
    return TypeError(
        f"{argument} cannot be pickled, so it cannot be sent to the ranks "
        f"({type(error).__name__}: {error}). It holds or closes over something that exists "
        "only in this process, such as a lock, an open file, a generator or a test case's "
        "self. Create that inside the function, or pass only the plain values that it needs."
    )


def _is_special_module(value: object) -> bool:
    """Like `torch.backends.cudnn`: cloudpickle knows only modules of the plain module type."""
    return (
        isinstance(value, ModuleType)
        and type(value) is not ModuleType
        and sys.modules.get(value.__name__) is value
    )
