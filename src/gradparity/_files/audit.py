"""Where the kernel cannot hold a call: has Python ask before it opens or changes a file.

Native code raises no audit event, so the writers of checkpoints are wrapped one by one.
"""

from __future__ import annotations

import errno
import fcntl
import os
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from gradparity._files.access import Access, Action, opening
from gradparity._files.places import SHARED_MEMORY

# For each event, its paths: the action, and the positions of the name and of its folder.
_EVENTS: dict[str, list[tuple[Action, int, int | None]]] = {
    "os.scandir": [(Action.READ, 0, None)],
    "os.mkdir": [(Action.CREATE, 0, 2)],
    "os.symlink": [(Action.CREATE, 1, 2)],
    "os.link": [(Action.APPEND, 0, 2), (Action.CREATE, 1, 3)],
    "os.remove": [(Action.REMOVE, 0, 1)],
    "os.rmdir": [(Action.REMOVE, 0, 1)],
    "os.rename": [(Action.REMOVE, 0, 2), (Action.REMOVE, 1, 3)],
    "os.truncate": [(Action.APPEND, 0, None)],
    "os.chmod": [(Action.APPEND, 0, 2)],
    "os.chown": [(Action.APPEND, 0, 3)],
    "os.utime": [(Action.APPEND, 0, 3)],
    "sqlite3.connect": [(Action.EDIT, 0, None)],
}
# The module, the path to the function, and the position and keyword of its file name.
_NATIVE_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, "name"),
    ("torch.jit", "RecursiveScriptModule.save", 1, "f"),
    ("safetensors.torch", "serialize_file", 1, "filename"),
    ("safetensors.numpy", "serialize_file", 1, "filename"),
)
_OVERWRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def install(allows: Callable[[Access], bool]) -> None:
    def require(access: Access) -> None:
        if not allows(access):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), access.path)

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" or event in _EVENTS:
            for access in _accesses(event, arguments):
                require(access)

    for module, path, position, keyword in _NATIVE_WRITERS:
        if find_spec(module.partition(".")[0]) is not None:
            _ask_first(import_module(module), path, position, keyword, require)
    _note_shared_memory(require)
    _note_lstat(require)
    sys.addaudithook(hear)


def _accesses(event: str, arguments: tuple[Any, ...]) -> Iterator[Access]:
    pid = os.getpid()
    if event == "open":
        name, _, flags = arguments
        if not isinstance(name, int):
            yield opening(_absolute(name), flags, pid)
        return
    if arguments[0] in (":memory:", "", None):
        return
    for action, name, folder in _EVENTS[event]:
        path = _absolute(arguments[name], None if folder is None else arguments[folder])
        is_new_name = action in (Action.CREATE, Action.EDIT) or (event, name) == ("os.rename", 1)
        follows_link = action not in (Action.CREATE, Action.REMOVE)
        yield Access(action, path, pid, is_new_name, follows_link)


def _absolute(name: Any, folder: int | None = None) -> str:
    if isinstance(name, int):
        return _path_of(name)
    start = os.getcwd() if folder is None or folder < 0 else _path_of(folder)
    return os.path.join(start, os.fsdecode(name))


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return f"/proc/self/fd/{descriptor}"


def _ask_first(
    owner: Any, path: str, position: int, keyword: str, require: Callable[[Access], None]
) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    write = getattr(owner, name)

    @wraps(write)
    def asking(*args: Any, **kwargs: Any) -> Any:
        file = args[position] if len(args) > position else kwargs[keyword]
        require(opening(_absolute(file), _OVERWRITING, os.getpid()))
        return write(*args, **kwargs)

    setattr(owner, name, asking)


def _note_lstat(require: Callable[[Access], None]) -> None:
    """`realpath` and `rmtree` ask it whether a folder is a link, which a stand-in must not seem."""
    lstat = os.lstat

    def asking(path: Any, *, dir_fd: int | None = None) -> os.stat_result:
        require(Access(Action.LOOK, _absolute(path, dir_fd), os.getpid()))
        return lstat(path, dir_fd=dir_fd)

    os.lstat = asking


def _note_shared_memory(require: Callable[[Access], None]) -> None:
    """The resource tracker that would free it is killed with the program."""
    native: Any = import_module("_posixshmem")
    shm_open = native.shm_open

    def asking(name: str, flags: int, mode: int = 0o777) -> Any:
        require(opening(f"{SHARED_MEMORY}/{name}", flags, os.getpid()))
        return shm_open(name, flags, mode)

    native.shm_open = asking
