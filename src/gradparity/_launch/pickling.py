"""Pickles the user's callables so that the ranks run the code that the caller has loaded."""

from __future__ import annotations

import csv
import functools
import io
import marshal
import os
import pickle
import site
import sys
import sysconfig
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle
import torch
from torch.nn.utils.rnn import PackedSequence

from gradparity._launch.compat import STORAGE_LOADER, hook_step, is_hooked_step

# cloudpickle's list of the modules that go by value is global.
_by_value_lock = threading.RLock()

_CACHED_FUNCTION = type(functools.cache(print))

# The classes in the arguments, by their id in the caller. A class that came back by value would
# overwrite the methods of the caller's own with copies that no longer see their module's globals.
_lent: WeakValueDictionary[int, type] = WeakValueDictionary()
_borrowed: WeakKeyDictionary[type, int] = WeakKeyDictionary()


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the code that a rank could not import, or would import in another version."""

    def __init__(self, file: io.BytesIO, sources: SourceFiles | None = None) -> None:
        """`sources` are given for a new process, which has none of the classes that were lent."""
        super().__init__(file, protocol=5)
        self._returns_classes = sources is None
        self.classes: dict[int, type] = {}
        self.code: list[object] = []
        self.sources = sources or SourceFiles()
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
        if type(value) is torch.device and value.type == "cuda" and value.index is not None:
            return _own_gpu, ()
        if type(value) is PackedSequence:  # Its `__new__` would refuse stand-ins for its tensors.
            return PackedSequence._make, (tuple(value),)
        if _is_special_module(value):
            return import_module, (value.__name__,)
        if type(value) is _CACHED_FUNCTION and self._cannot_be_imported(value):
            return _cache, (value.__wrapped__, value.cache_parameters())
        if is_hooked_step(value) and self._cannot_be_imported(value):
            # By value it would take along copies of torch's global hooks, and never see new ones.
            return hook_step, (vars(value)["__wrapped__"],)
        if isinstance(value, type):
            if value in _borrowed and self._returns_classes:
                return _find_lent, (_borrowed[value],)
            if self._is_renamed(value):
                return getattr, (module_of(value), value.__name__)
            self.classes[id(value)] = value
        if isinstance(value, type | FunctionType | ModuleType):
            self.code.append(value)
            self._choose_route(module_of(value))
        return super().reducer_override(value)

    def _is_renamed(self, kind: type) -> bool:
        """As torch's `SDPBackend`, which pickle would look for under its old `__qualname__`."""
        module = module_of(kind)
        is_there = module is not None and vars(module).get(kind.__name__) is kind
        return (
            is_there and kind.__qualname__ != kind.__name__ and not self._cannot_be_imported(kind)
        )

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


class CodeUnpickler(pickle.Unpickler):
    """Puts CUDA tensors on this process's own GPU, whichever they were on in the caller."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == STORAGE_LOADER:
            return _load_storage
        return super().find_class(module, name)


def dumps(value: object, sources: SourceFiles | None = None) -> bytes:
    file = io.BytesIO()
    CodePickler(file, sources).dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return CodeUnpickler(io.BytesIO(data)).load()


def dump_arguments(
    arguments: Mapping[str, Any], sources: SourceFiles
) -> tuple[bytes, list[object]]:
    """One pickle for each argument, so that an error can name it; and the code that they name.

    They share one memo, so an object that two arguments close over is one object on the ranks too.
    """
    __tracebackhide__ = True
    file = io.BytesIO()
    pickler = CodePickler(file, sources)
    pickler.dump(list(arguments))
    for name, value in arguments.items():
        try:
            pickler.dump(value)
        except Exception as error:
            raise unpicklable(name, error) from None
    lent = {key: kind for key, kind in pickler.classes.items() if kind.__module__ != "builtins"}
    _lent.update(lent)
    pickler.dump(lent)
    return file.getvalue(), pickler.code


def load_arguments(data: bytes) -> dict[str, Any]:
    unpickler = CodeUnpickler(io.BytesIO(data))
    arguments = {}
    for name in unpickler.load():
        try:
            arguments[name] = unpickler.load()
        except Exception as error:
            raise RuntimeError(
                f"{name} could not be rebuilt on the rank. Whatever it refers to must be "
                "importable in a new process, or be created inside the function."
            ) from error
    for key, kind in unpickler.load().items():
        _lent[key] = kind
        _borrowed[kind] = key
    return arguments


def _own_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _load_storage(data: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:
        return storage.to(device=_own_gpu()) if location.startswith("cuda") else None

    return torch.load(io.BytesIO(data), map_location=place, weights_only=False)


def _cache(function: Any, parameters: Mapping[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _find_lent(key: int) -> type:
    return _lent[key]


def unpicklable(argument: str, error: Exception) -> TypeError:
    return TypeError(
        f"{argument} cannot be pickled, so it cannot be sent to another process "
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


# Whether a rank that imports a module gets the code that the caller has loaded.


def _process_start() -> float:
    """When this process began; the present moment where the system does not say."""
    if sys.platform == "linux":
        with suppress(OSError):
            ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
            # Rounded up, or a file that was written just before would count as edited since.
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
            if ticks:
                return time.time() - age
    return time.time()


_STARTED = _process_start()
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)
# However these are installed, the ranks hold them already.
_ALWAYS_IMPORTED = ("gradparity", "torch", "cloudpickle", "__main__")


class SourceFiles:
    """Remembers its answers, so it should last no longer than one pickling."""

    def __init__(self) -> None:
        self._differs: dict[str, bool] = {}
        self._unedited: set[int] = set()
        """The ids of modules that lead to no edited one, and need not be walked again."""

    def differs_on_ranks(self, module: ModuleType) -> bool:
        name = module.__name__
        if name not in self._differs:
            self._differs[name] = is_users(module) and (
                not _is_importable(module) or self._leads_to_an_edit(module)
            )
        return self._differs[name]

    def _leads_to_an_edit(self, module: ModuleType) -> bool:
        reached = list(reachable_modules([module], self._unedited))
        if any(map(_was_edited, reached)):
            return True
        self._unedited.update(map(id, reached))
        return False


def module_of(value: object) -> ModuleType | None:
    if isinstance(value, ModuleType):
        return value
    name = getattr(value, "__module__", None)
    return sys.modules.get(name) if isinstance(name, str) else None


def is_users_code(value: object) -> bool:
    home = module_of(value)
    return home is None or home.__name__ == "__main__" or is_users(home)


def is_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return (
        isinstance(file, str)
        and _is_users_file(file)
        and module.__name__.partition(".")[0] not in _ALWAYS_IMPORTED
    )


@functools.cache  # Each check asks about thousands of modules.
def _is_users_file(file: str) -> bool:
    if not file.endswith(".py") or not os.path.isabs(file) or file.startswith(_INSTALLED):
        return False
    real = Path(file).resolve()
    if str(real).startswith(_INSTALLED):
        return False
    return not any(real in _installed_in(folder) for folder in real.parents)


@functools.cache
def _installed_in(folder: Path) -> frozenset[Path]:
    """The files that an installer has recorded there, as `pip install --target` does.

    An editable install records none of its sources, so those stay the user's.
    """
    files: set[Path] = set()
    for package in metadata.distributions(path=[str(folder)]):
        record = package.read_text("RECORD") or ""
        files.update(folder / row[0] for row in csv.reader(record.splitlines()) if row)
    return frozenset(files)


def reachable_modules(code: Iterable[object], skipped: Iterable[int] = ()) -> Iterator[ModuleType]:
    """The user's modules that hold `code`, and every one that their globals lead to."""
    seen = set(skipped)
    pending = list(code)
    while pending:
        value = pending.pop()
        # By its type, since isinstance() would wake lazy proxies.
        is_code = issubclass(type(value), type | FunctionType | ModuleType)
        module = module_of(value if is_code else type(value))
        if isinstance(module, ModuleType) and id(module) not in seen:
            seen.add(id(module))
            if is_users(module):
                yield module
                pending += tuple(vars(module).values())


def _was_edited(module: ModuleType) -> bool:
    try:
        return _STARTED < os.stat(str(module.__file__)).st_mtime <= time.time()
    except OSError:
        return True


def _is_importable(module: ModuleType) -> bool:
    """Whether its name leads to its file. Under `--import-mode=importlib` a test's does not."""
    parts = module.__name__.split(".")
    path = None
    origin = None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        try:
            specs = (finder.find_spec(name, path) for finder in sys.meta_path)
            spec = next(spec for spec in specs if spec is not None)
            path = list(spec.submodule_search_locations or ())
            origin = spec.origin
        except (StopIteration, ImportError, AttributeError, KeyError):
            return False
    return origin is not None and os.path.realpath(origin) == os.path.realpath(str(module.__file__))
