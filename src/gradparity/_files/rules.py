"""Decides each access of a run: it goes ahead, goes to a private copy, or refuses the check."""

from __future__ import annotations

import os
import stat
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from gradparity._errors import CannotCheck
from gradparity._files.access import READ_ONLY, Access, Action, is_in, is_within
from gradparity._files.mirror import Mirror
from gradparity._files.places import SHARED_MEMORY, Places

_MOST_LINKS = 40
_LARGEST_COPY = 1 << 30
_KERNEL = ("/dev", "/proc", "/sys")
_REMEDY = (
    "Give the program a relative path or one in ctx.folder, so that each run writes a private "
    "copy. To let all runs use the real place, pass Options(writable=[{!r}])."
)


@dataclass(eq=False)
class Workspace:
    """What belongs to one run. Restarted ranks have that of the ranks before them."""

    mirror: Mirror
    private: list[str]
    """The folders that no other run uses."""


@dataclass
class Rules:
    places: Places
    remove_later: Callable[[str], None]
    launchers_folders: set[str] = field(default_factory=set)
    _writers: dict[str, set[Workspace]] = field(default_factory=dict)
    """Of each path that a run has made in a folder that is open to new files."""
    _written_names: set[str] = field(default_factory=set)

    def allows(self, workspace: Workspace, access: Access) -> bool:
        """Prepares the mirror for the access. Raises `CannotCheck` if it would do harm.

        Returns `False` for a write that the system would have denied anyway.
        """
        if access.action in READ_ONLY:
            self._prepare_reading(workspace, access)
            return True
        path = _resolve(access, workspace.mirror, is_writing=False)
        if not _would_write(access, path):
            return True
        path = _resolve(access, workspace.mirror, is_writing=True)
        if is_within(path, workspace.mirror.root) and access.action is Action.REMOVE:
            workspace.mirror.complete(path)  # Or a folder with files would seem empty.
        if is_in(path, workspace.private) or self._is_open_to_all(path):
            return True
        exists = os.path.lexists(path)
        if self._writers_of(path) or (not exists and self._is_open_to_new_files(path)):
            if access.action is Action.EDIT:
                self._require_own(workspace, path)
            self._record(workspace, path)
            return True
        if not exists and self._leads_to_an_open_place(path):
            return True
        changes_folder = not exists or access.action is Action.REMOVE
        if not os.access(os.path.dirname(path) if changes_folder else path, os.W_OK):
            return False
        if not exists:
            raise _refusal(f"it would create {path}", os.path.dirname(path))
        verb = "delete or replace" if access.action is Action.REMOVE else "change"
        raise _refusal(f"it would {verb} {path}, which was there before the check", path)

    def _prepare_reading(self, workspace: Workspace, access: Access) -> None:
        mirror = workspace.mirror
        is_suspect = os.path.basename(access.path) in self._written_names
        # Most reads are of installed modules, and resolving each would slow the run.
        if not is_suspect and not access.path.startswith(("/proc/", mirror.root)):
            return
        path = _resolve(access, mirror, is_writing=False)
        if access.action is Action.LOOK:
            return
        if is_within(path, mirror.root):
            mirror.prepare_listing(path)
        else:
            self._require_own(workspace, path)

    def _is_open_to_all(self, path: str) -> bool:
        if is_in(path, _KERNEL) and not is_within(path, SHARED_MEMORY):
            return True
        if "__pycache__" in path.split("/") or is_in(path, self.launchers_folders):
            return True
        return is_in(path, self.places.caches) or is_in(path, self.places.allowed)

    def _is_open_to_new_files(self, path: str) -> bool:
        return is_in(path, self.places.temporary) or is_in(path, self.places.settings)

    def _leads_to_an_open_place(self, path: str) -> bool:
        places = *self.places.caches, *self.places.allowed, *self.places.settings
        return any(is_within(place, path) for place in places)

    def _writers_of(self, path: str) -> set[Workspace]:
        """A file in a folder that was renamed has the writers of that folder."""
        while path != "/" and path not in self._writers:
            path = os.path.dirname(path)
        return self._writers.get(path, set())

    def _record(self, workspace: Workspace, path: str) -> None:
        if os.path.dirname(path) == SHARED_MEMORY and path not in self._writers:
            self.remove_later(path)
        self._writers.setdefault(path, set()).add(workspace)
        self._written_names.add(os.path.basename(path))

    def _require_own(self, workspace: Workspace, path: str) -> None:
        """A run that resumed from another's checkpoint would make the comparison void."""
        if self._writers_of(path) <= {workspace} or is_in(path, self.places.settings):
            return
        if self._is_open_to_all(path):
            return
        if os.path.isfile(path) and os.path.getsize(path):  # An empty one is a lock.
            raise _refusal(f"one of its runs would read {path}, which another run wrote", path)


def _refusal(problem: str, place: str) -> CannotCheck:
    return CannotCheck(f"{problem}. That was prevented. {_REMEDY.format(place)}", "unsafe_write")


def _would_write(access: Access, path: str) -> bool:
    """Not if the call is bound to fail, as `mkdir` of an existing folder is, or opens a pipe."""
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return access.may_create and os.path.isdir(os.path.dirname(path))
    if access.action is Action.CREATE:
        return False
    if access.action is Action.REMOVE:
        return True
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode)


def _resolve(access: Access, mirror: Mirror, is_writing: bool) -> str:
    """Follows the path as the kernel will. Before a write, it makes each stand-in private."""
    resolved = "/"
    parts = deque(access.path.rstrip("/").split("/"))
    links = 0
    while parts:
        part = parts.popleft()
        if part in ("", "."):
            continue
        if part == "..":
            resolved = os.path.dirname(resolved)
            continue
        if resolved == "/proc" and part in ("self", "thread-self"):
            part = str(access.pid)
        path = os.path.join(resolved, part)
        is_followed = bool(parts) or access.follows_link
        if is_within(resolved, mirror.root):
            mirror.reveal(path)
            real = mirror.real_behind(path)
            if real is not None and is_writing and is_followed:
                _make_private(mirror, path, real, access.action is not Action.OVERWRITE)
            elif real is not None and os.path.isdir(real):
                mirror.unfold_if_small(path, real)
        target = _link_target(path) if is_followed and links < _MOST_LINKS else None
        if target is None:
            resolved = path
            continue
        links += 1
        parts.extendleft(reversed(target.split("/")))
        if os.path.isabs(target):
            resolved = "/"
    return resolved


def _link_target(path: str) -> str | None:
    try:
        target = os.readlink(path)
    except OSError:
        return None
    # A descriptor's link may name a pipe, or a file that has been deleted.
    return None if is_within(path, "/proc") and not os.path.exists(target) else target


def _make_private(mirror: Mirror, path: str, real: str, keeps_content: bool) -> None:
    if os.path.isdir(real):
        mirror.unfold(path)
    elif os.path.isfile(real) and os.access(real, os.R_OK):
        if keeps_content and os.path.getsize(real) > _LARGEST_COPY:
            raise CannotCheck(
                f"it would change {real}, which is too large to copy for each run. That was "
                "prevented. Open it for reading only, or to let all runs change the real file, "
                f"pass Options(writable=[{real!r}]).",
                "unsafe_write",
            )
        mirror.copy(path, real, keeps_content)
