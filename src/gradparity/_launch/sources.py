"""Tells whether a rank that imports a module gets the code that the caller has loaded."""

import os
import site
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType


def _process_start() -> float:
    """When this process began; the present moment where the system does not say."""
    if sys.platform == "linux":
        with suppress(OSError):
            ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
            age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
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


class Sources:
    """Remembers its answers, so it should last no longer than one pickling."""

    def __init__(self) -> None:
        self._differs: dict[str, bool] = {}

    def differs_on_ranks(self, module: ModuleType) -> bool:
        name = module.__name__
        if name not in self._differs:
            self._differs[name] = is_users(module) and (
                not _is_importable(module) or any(map(_was_edited, _with_imports(module)))
            )
        return self._differs[name]


def module_of(value: object) -> ModuleType | None:
    if isinstance(value, ModuleType):
        return value
    name = getattr(value, "__module__", None)
    return sys.modules.get(name) if isinstance(name, str) else None


def is_users(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and os.path.isabs(file)
        and not file.startswith(_INSTALLED)
        and module.__name__.partition(".")[0] not in _ALWAYS_IMPORTED
    )


def _with_imports(module: ModuleType) -> Iterator[ModuleType]:
    """`module`, and every module of the user's that its globals lead to."""
    seen, pending = {id(module)}, [module]
    while pending:
        yield (current := pending.pop())
        for value in tuple(vars(current).values()):
            # By its type, since isinstance() would wake lazy proxies.
            if issubclass(type(value), type | FunctionType | ModuleType):
                other = module_of(value)
                if isinstance(other, ModuleType) and id(other) not in seen and is_users(other):
                    seen.add(id(other))
                    pending.append(other)


def _was_edited(module: ModuleType) -> bool:
    try:
        return _STARTED < os.stat(str(module.__file__)).st_mtime <= time.time()
    except OSError:
        return True


def _is_importable(module: ModuleType) -> bool:
    """Whether its name leads to its file. Under `--import-mode=importlib` a test's does not."""
    parts = module.__name__.split(".")
    path, origin = None, None
    for depth in range(1, len(parts) + 1):
        name = ".".join(parts[:depth])
        try:
            specs = (finder.find_spec(name, path) for finder in sys.meta_path)
            spec = next(spec for spec in specs if spec is not None)
            path, origin = list(spec.submodule_search_locations or ()), spec.origin
        except (StopIteration, ImportError, AttributeError, KeyError):
            return False
    return origin is not None and os.path.realpath(origin) == os.path.realpath(str(module.__file__))
