"""Pickles the user's callables so that the ranks run the code that the caller has loaded."""

from __future__ import annotations

import io
import pickle
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from gradparity._launch.sources import Sources, module_of

# cloudpickle's list of the modules that go by value is global.
_by_value_lock = threading.RLock()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the code that a rank could not import, or would import in another version."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self._sources = Sources()
        self._registered: list[ModuleType] = []

    def dump(self, value: object) -> None:
        with _by_value_lock:
            try:
                super().dump(value)
            finally:
                while self._registered:
                    cloudpickle.unregister_pickle_by_value(self._registered.pop())

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType | ModuleType):
            self._choose_route(module_of(value))
        return super().reducer_override(value)

    def _choose_route(self, module: ModuleType | None) -> None:
        if module is None or sys.modules.get(module.__name__) is not module:
            return
        if module.__name__ in cloudpickle.list_registry_pickle_by_value():
            return
        if self._sources.differs_on_ranks(module):
            cloudpickle.register_pickle_by_value(module)
            self._registered.append(module)


def dump_arguments(arguments: Mapping[str, Any]) -> bytes:
    """One pickle for each argument, so that an error can name it.

    They share one memo, so an object that two arguments close over is one object on the ranks too.
    """
    file = io.BytesIO()
    pickler = CodePickler(file)
    pickler.dump(list(arguments))
    for name, value in arguments.items():
        with naming_unpicklable(name):
            pickler.dump(value)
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
    return arguments


@contextmanager
def naming_unpicklable(argument: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TypeError(
            f"{argument} cannot be pickled, so it cannot be sent to the ranks "
            f"({type(error).__name__}: {error}). It holds or closes over something that exists "
            "only in this process, such as a lock, an open file, a generator or a test case's "
            "self. Create that inside the function, or pass only the plain values that it needs."
        ) from None
