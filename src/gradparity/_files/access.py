"""What a process is about to do to a file."""

from __future__ import annotations

import os
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple


class Action(Enum):
    LOOK = auto()
    """Asks whether it exists, or for its attributes."""
    READ = auto()
    """Reads a file, or lists a folder."""
    CREATE = auto()
    """Makes a new name, and fails if it is taken."""
    APPEND = auto()
    """Changes it, and keeps the rest of it, without reading it."""
    EDIT = auto()
    """Reads it and changes it."""
    OVERWRITE = auto()
    REMOVE = auto()
    """Takes its name away, or gives that to another file."""


READ_ONLY = (Action.LOOK, Action.READ)


class Access(NamedTuple):
    action: Action
    path: str
    """Absolute, with its links not yet resolved."""
    pid: int
    may_create: bool = False
    follows_link: bool = True
    """Whether a link at the end of the path is followed."""


def opening(path: str, flags: int, pid: int) -> Access:
    """The access that `os.open(path, flags)` makes."""
    may_create = bool(flags & os.O_CREAT)
    if flags & os.O_DIRECTORY:
        return Access(Action.READ, path, pid)
    if may_create and flags & os.O_EXCL:
        return Access(Action.CREATE, path, pid, may_create=True, follows_link=False)
    if flags & os.O_TRUNC:
        return Access(Action.OVERWRITE, path, pid, may_create)
    if flags & os.O_RDWR:
        return Access(Action.EDIT, path, pid, may_create)
    if flags & os.O_WRONLY or (may_create and not os.path.exists(path)):
        return Access(Action.APPEND, path, pid, may_create)
    return Access(Action.READ, path, pid)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))


def is_in(path: str, folders: Iterable[str]) -> bool:
    return any(is_within(path, folder) for folder in folders)
