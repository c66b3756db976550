"""Reads from the Python stack who made a call, and in which phase."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from types import FrameType

from gradparity import _compat
from gradparity._record.compat import frames
from gradparity._record.compat.frames import Role

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAUNCHER_FOLDER = f"{_PACKAGE_FOLDER}_launch{os.sep}"
_STANDARD_FOLDER = sysconfig.get_path("stdlib") + os.sep


def _walk() -> Iterator[FrameType]:
    """The frames of this thread, innermost first.

    A thread that torch started works for the main thread, so that one's frames follow.
    """
    yield from _outwards(sys._getframe(1))
    if frames.is_foreign(threading.current_thread()):
        yield from _outwards(sys._current_frames().get(threading.main_thread().ident or 0))


def roles() -> Iterator[tuple[Role, FrameType]]:
    """The frames that have a known role, innermost first."""
    for frame in _walk():
        if role := frames.role(frame.f_code):
            yield role, frame


def current_phase() -> str:
    # Compiled autograd runs outside any autograd task, and so does FSDP's last reduction when a
    # pipeline schedule calls for it.
    found = {role for role, _ in roles()}
    if _compat.in_autograd_task() or found & {Role.BACKWARD, Role.FSDP_REDUCE}:
        return "backward"
    is_update = Role.OPTIMIZER_STEP in found and Role.MODULE_CALL not in found
    return "optimizer" if is_update else "forward"


def source_line() -> str:
    """The innermost line of the user's code, or of torch's where only torch is involved."""
    fallback = ""
    for frame in _walk():
        filename = frame.f_code.co_filename
        if filename.startswith(_LAUNCHER_FOLDER):
            break  # what started the rank says nothing about its collectives
        if _is_users(filename):
            return _format(frame)
        is_torch = filename.startswith(frames.TORCH_FOLDER)
        if not fallback and is_torch and not frames.is_plumbing(filename):
            fallback = _format(frame)
    return fallback


def is_awaited_unseen() -> bool:
    """Whether the collective being launched is DDP's, whose wait is certain but cannot be seen."""
    files = (frame.f_code.co_filename for frame in _outwards(sys._getframe(1)))
    caller = next((name for name in files if not name.startswith(_PACKAGE_FOLDER)), None)
    return caller is None or frames.waits_in_cpp(caller)


def serves_data_parallel() -> bool:
    """Whether the collective being launched is DDP's or FSDP's, and not the model's own."""
    for frame in _outwards(sys._getframe(1)):
        code = frame.f_code
        if frames.is_data_parallel(code.co_filename):
            return True
        if _is_users(code.co_filename) or frames.role(code) is Role.MODULE_CALL:
            break
    return False


def is_in_forward() -> bool:
    """Whether the collective being launched is inside the call of a module."""
    calls = _outwards(sys._getframe(1))
    return any(frames.role(frame.f_code) is Role.MODULE_CALL for frame in calls)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _format(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


@functools.lru_cache(maxsize=4096)
def _is_users(filename: str) -> bool:
    if filename.startswith((_PACKAGE_FOLDER, frames.TORCH_FOLDER)) or frames.is_generated(filename):
        return False
    if filename.startswith(_STANDARD_FOLDER) and "-packages" not in filename:
        return False
    return f"{os.sep}torchao{os.sep}" not in filename


def script_line() -> str:
    """The innermost line outside installed packages. For a Trainer, that is where it started."""
    for frame in _outwards(sys._getframe(1)):
        filename = frame.f_code.co_filename
        if filename.startswith(_LAUNCHER_FOLDER):
            break
        if _is_users(filename) and "-packages" not in filename:
            return _format(frame)
    return source_line()
