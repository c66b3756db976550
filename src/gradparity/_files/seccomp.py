"""Has Linux hold each call that opens or changes a file until the guard has answered.

A seccomp filter needs no privilege and no namespace, and passes to every thread and subprocess. So
it also holds for native code, in a default container.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import platform
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import update_wrapper
from typing import Any, NamedTuple

from gradparity._files.access import Access, Action, opening


class _Path(NamedTuple):
    """A path among a call's arguments. The numbers are positions."""

    action: Action | None
    """`None` for a call that opens the file, whose flags follow the path."""
    name: int | None
    folder: int | None = None
    """The descriptor to which the name is relative, or of the file itself if it has no name."""
    follows_link: bool = True
    may_create: bool = False


class _Call(NamedTuple):
    x86_64: int
    aarch64: int | None
    paths: tuple[_Path, ...] = ()


def _new(name: int, folder: int | None = None) -> _Path:
    return _Path(Action.CREATE, name, folder, follows_link=False, may_create=True)


def _removed(name: int, folder: int | None = None) -> _Path:
    return _Path(Action.REMOVE, name, folder, follows_link=False)


def _replaced(name: int, folder: int | None = None) -> _Path:
    return _Path(Action.REMOVE, name, folder, follows_link=False, may_create=True)


def _changed(name: int | None, folder: int | None = None) -> _Path:
    return _Path(Action.APPEND, name, folder)


_WRITES = {
    "open": _Call(2, None, (_Path(None, 0),)),
    "openat": _Call(257, 56, (_Path(None, 1, 0),)),
    "creat": _Call(85, None, (_Path(Action.OVERWRITE, 0, may_create=True),)),
    "truncate": _Call(76, 45, (_changed(0),)),
    "mkdir": _Call(83, None, (_new(0),)),
    "mkdirat": _Call(258, 34, (_new(1, 0),)),
    "mknod": _Call(133, None, (_new(0),)),
    "mknodat": _Call(259, 33, (_new(1, 0),)),
    "symlink": _Call(88, None, (_new(1),)),
    "symlinkat": _Call(266, 36, (_new(2, 1),)),
    # A second name would let later writes reach the file.
    "link": _Call(86, None, (_changed(0), _new(1))),
    "linkat": _Call(265, 37, (_changed(1, 0), _new(3, 2))),
    "unlink": _Call(87, None, (_removed(0),)),
    "unlinkat": _Call(263, 35, (_removed(1, 0),)),
    "rmdir": _Call(84, None, (_removed(0),)),
    "rename": _Call(82, None, (_removed(0), _replaced(1))),
    "renameat": _Call(264, 38, (_removed(1, 0), _replaced(3, 2))),
    "renameat2": _Call(316, 276, (_removed(1, 0), _replaced(3, 2))),
    "chmod": _Call(90, None, (_changed(0),)),
    "fchmod": _Call(91, 52, (_changed(None, 0),)),
    "fchmodat": _Call(268, 53, (_changed(1, 0),)),
    "fchmodat2": _Call(452, 452, (_changed(1, 0),)),
    "chown": _Call(92, None, (_changed(0),)),
    "fchown": _Call(93, 55, (_changed(None, 0),)),
    "lchown": _Call(94, None, (_changed(0),)),
    "fchownat": _Call(260, 54, (_changed(1, 0),)),
    "utime": _Call(132, None, (_changed(0),)),
    "utimes": _Call(235, None, (_changed(0),)),
    "futimesat": _Call(261, None, (_changed(1, 0),)),
    "utimensat": _Call(280, 88, (_changed(1, 0),)),
    "setxattr": _Call(188, 5, (_changed(0),)),
    "lsetxattr": _Call(189, 6, (_changed(0),)),
    "fsetxattr": _Call(190, 7, (_changed(None, 0),)),
    "removexattr": _Call(197, 14, (_changed(0),)),
    "lremovexattr": _Call(198, 15, (_changed(0),)),
    "fremovexattr": _Call(199, 16, (_changed(None, 0),)),
}
# The mirror must link a name before it is looked up.
_LOOKUPS = {
    "stat": _Call(4, None, (_Path(Action.LOOK, 0),)),
    "lstat": _Call(6, None, (_Path(Action.LOOK, 0),)),
    "newfstatat": _Call(262, 79, (_Path(Action.LOOK, 1, 0),)),
    "statx": _Call(332, 291, (_Path(Action.LOOK, 1, 0),)),
    "access": _Call(21, None, (_Path(Action.LOOK, 0),)),
    "faccessat": _Call(269, 48, (_Path(Action.LOOK, 1, 0),)),
    "faccessat2": _Call(439, 439, (_Path(Action.LOOK, 1, 0),)),
    "readlink": _Call(89, None, (_Path(Action.LOOK, 0),)),
    "readlinkat": _Call(267, 78, (_Path(Action.LOOK, 1, 0),)),
    "chdir": _Call(80, 49, (_Path(Action.LOOK, 0),)),
    "statfs": _Call(137, 43, (_Path(Action.LOOK, 0),)),
    "execve": _Call(59, 221, (_Path(Action.LOOK, 0),)),
}
# These hide their paths from a filter. Libraries use the older calls where they are missing.
_WITHHELD = {"io_uring_setup": _Call(425, 425), "openat2": _Call(437, 437)}
_SECCOMP = _Call(317, 277)
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# From linux/seccomp.h, linux/filter.h, linux/prctl.h and linux/fcntl.h.
_LOAD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_NOTIFY = 0x7FC00000
_FAIL = 0x00050000
_SET_MODE_FILTER = 1
_NEW_LISTENER = 8
_CONTINUE = 1
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_SET_FLAGS = 0x40082104
_SYNC_WAKE_UP = 1
_NO_NEW_PRIVILEGES = 38
_WORKING_DIRECTORY = -100
_LONGEST_PATH = 4096
# A lookup that starts at this descriptor is not held. It is none, so the path must be absolute.
_UNHELD = -4242
_NOTICE = struct.Struct("QIIiIQ6Q")
_REPLY = struct.Struct("QqiI")
_FIRST_KERNEL = (5, 5)  # It can let a held call go on.

_MACHINE = platform.machine()


def _number(call: _Call) -> int | None:
    return call.aarch64 if _MACHINE == "aarch64" else call.x86_64


_BY_NUMBER = {_number(call): call for call in (*_WRITES.values(), *_LOOKUPS.values())}


def install() -> int | None:
    """Filters this thread and all that it starts. Returns the listener, if the system has them."""
    if sys.platform != "linux" or _MACHINE not in _ARCHITECTURES:
        return None
    major, minor = platform.release().replace("-", ".").split(".")[:2]
    if (int(major), int(minor)) < _FIRST_KERNEL:
        return None
    code = ctypes.create_string_buffer(b"".join(_filter()))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    listener: int = libc.syscall(_number(_SECCOMP), _SET_MODE_FILTER, _NEW_LISTENER, program)
    if listener < 0:
        return None
    with suppress(OSError):  # From Linux 6.6 on, this makes each answer several times faster.
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    _spare_installed_files()
    return listener


class _Stat:
    """`os.stat` or `os.lstat`. Like those, and unlike a function, it does not become a method."""

    def __init__(self, original: Callable[..., os.stat_result]) -> None:
        update_wrapper(self, original)
        self._original = original
        self._installed = f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"

    def __call__(self, path: Any, **options: Any) -> os.stat_result:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if isinstance(name, str) and name.startswith(self._installed):
            options["dir_fd"] = _UNHELD
        return self._original(path, **options)


def _spare_installed_files() -> None:
    """The mirror has no part in these lookups, and transformers makes one for each installed file.

    With one guard for all processes, they made its import take five times as long.
    """
    for name in ("stat", "lstat"):
        original = getattr(os, name)
        sparing = _Stat(original)
        setattr(os, name, sparing)
        setattr(sys.modules["posix"], name, sparing)  # for importlib
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(sparing)


def _filter() -> Iterator[bytes]:
    def instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_true, if_false, value)

    yield instruction(_LOAD, 4)
    yield instruction(_JUMP_IF_EQUAL, _ARCHITECTURES[_MACHINE], if_true=1)
    yield instruction(_RETURN, _FAIL | errno.ENOSYS)  # A 32-bit program has other numbers.
    yield instruction(_LOAD, 0)
    yield instruction(_JUMP_IF_EQUAL, _number(_LOOKUPS["newfstatat"]) or 0, if_false=4)
    yield instruction(_LOAD, 16)  # The first argument.
    yield instruction(_JUMP_IF_EQUAL, ctypes.c_uint32(_UNHELD).value, if_false=1)
    yield instruction(_RETURN, _ALLOW)
    yield instruction(_RETURN, _NOTIFY)
    for calls, outcome in ((_WRITES | _LOOKUPS, _NOTIFY), (_WITHHELD, _FAIL | errno.ENOSYS)):
        for call in calls.values():
            if (number := _number(call)) is not None:
                yield instruction(_JUMP_IF_EQUAL, number, if_false=1)
                yield instruction(_RETURN, outcome)
    yield instruction(_RETURN, _ALLOW)


def can_read(pid: int) -> bool:
    """Whether this process may read the paths in that one's memory, which Yama can forbid."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError:
        return False
    return True


def answer(listener: int, allows: Callable[[Access], bool]) -> None:
    """Takes one held call, and lets it go on only if every access of it is allowed."""
    notice = bytearray(_NOTICE.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, notice)
    except OSError:  # The process has died, or a signal has cut its call short.
        return
    identity, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
    try:
        accesses = [_access(path, arguments, pid) for path in _BY_NUMBER[number].paths]
    except OSError:  # The same, or the path is no valid address.
        is_allowed = False
    else:
        is_allowed = all(map(allows, accesses))
    if is_allowed:
        reply = _REPLY.pack(identity, 0, 0, _CONTINUE)
    else:
        reply = _REPLY.pack(identity, 0, -errno.EACCES, 0)
    with suppress(OSError):
        fcntl.ioctl(listener, _SEND, reply)


def _access(path: _Path, arguments: list[int], pid: int) -> Access:
    name = ""
    if path.name is not None and arguments[path.name]:
        name = _read_string(pid, arguments[path.name])
    folder = _WORKING_DIRECTORY
    if path.folder is not None:
        folder = ctypes.c_int(arguments[path.folder]).value
    start = f"/proc/{pid}/cwd" if folder == _WORKING_DIRECTORY else f"/proc/{pid}/fd/{folder}"
    whole = os.path.join(start, name)
    if path.action is None:
        assert path.name is not None
        return opening(whole, arguments[path.name + 1], pid)
    return Access(path.action, whole, pid, path.may_create, path.follows_link)


def _read_string(pid: int, address: int) -> str:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0])
    finally:
        os.close(memory)
