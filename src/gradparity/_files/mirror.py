"""A private view of the file system, in which a run's relative paths lie.

`/home/me/project/out` appears as `<root>/home/me/project/out`. The mirror starts with only the
folders that lead to the working directory, and gains each name when the run first asks for it. A
new name is a *stand-in*: a link to the real file or folder. Just before a write, a file's stand-in
becomes a private copy, and a folder's is *unfolded* into a private folder.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from gradparity._files.access import is_in

# A stand-in's target starts with this, which tells it from a program's link even after a rename.
_MARK = "/./"
# A tree with more entries is taken for a data set, which is read fastest through one link.
_MOST_ENTRIES = 1000


@dataclass
class _Partial:
    """A private folder that does not have all the names of the real one yet."""

    real: str
    linked: set[str] = field(default_factory=set)


class Mirror:
    def __init__(self, root: str, directory: str, shared: Collection[str]) -> None:
        """Writes to the `shared` places are meant to reach them, so they stay stand-ins."""
        self.root = root
        self.directory = root + directory
        self._shared = (*shared, "/proc")
        self._partial: dict[object, _Partial] = {}
        """By inode, which stays when the program renames the folder."""
        self._large: set[str] = set()
        self._sees_lookups = True
        self._make_folder(root, "/")
        for folder in reversed((Path(directory), *Path(directory).parents[:-1])):
            path = root + str(folder).rstrip("/")
            self.reveal(path)
            if self.real_behind(path):
                self.unfold(path)

    def real_behind(self, path: str) -> str | None:
        """The real path, if `path` is a stand-in that may be made private."""
        with suppress(OSError):
            target = os.readlink(path)
            real = "/" + target.removeprefix(_MARK)
            if target.startswith(_MARK) and not is_in(real, self._shared):
                return real
        return None

    def stop_waiting_for_lookups(self) -> None:
        """For a run whose lookups the guard cannot see. Each folder then has all its names."""
        self._sees_lookups = False
        for folder in (Path(self.directory), *Path(self.directory).parents):
            self.complete(str(folder))

    def reveal(self, path: str) -> None:
        folder, name = os.path.split(path)
        partial = self._partial.get(_inode(folder))
        if partial is not None and name not in partial.linked:
            partial.linked.add(name)
            self._link(os.path.join(partial.real, name), path)

    def complete(self, folder: str) -> None:
        partial = self._partial.pop(_inode(folder), None)
        if partial is None:
            return
        with suppress(PermissionError, FileNotFoundError):
            for name in set(os.listdir(partial.real)) - partial.linked:
                self._link(os.path.join(partial.real, name), os.path.join(folder, name))

    def prepare_listing(self, folder: str) -> None:
        """`os.walk` and `rglob` would skip a folder that is a link."""
        self.complete(folder)
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            for entry in list(os.scandir(folder)):
                if entry.is_symlink() and entry.is_dir() and self.real_behind(entry.path):
                    self.unfold(entry.path)

    def unfold_if_small(self, path: str, real: str) -> None:
        """`realpath` would lead out of a folder that is a link, and `rmtree` would refuse it."""
        if real in self._large:
            return
        if _is_large(real):
            self._large.add(real)
        else:
            self.unfold(path)

    def unfold(self, path: str) -> None:
        real = self.real_behind(path)
        assert real is not None
        draft = self._draft()
        self._make_folder(draft, real)
        os.unlink(path)
        os.rename(draft, path)

    def copy(self, path: str, real: str, keeps_content: bool) -> None:
        draft = self._draft()
        shutil.copyfile(real if keeps_content else os.devnull, draft)
        shutil.copystat(real, draft)
        os.replace(draft, path)

    def _draft(self) -> str:
        """Other ranks must not see a folder or a file that is half made."""
        return f"{self.root}-draft"

    def _make_folder(self, path: str, real: str) -> None:
        os.mkdir(path)
        self._partial[_inode(path)] = _Partial(real)
        if not self._sees_lookups:
            self.complete(path)

    def _link(self, real: str, path: str) -> None:
        if os.path.islink(real):
            # The user's own link leads to the private view of its target.
            target = os.readlink(real)
            os.symlink(self.root + target if os.path.isabs(target) else target, path)
        elif os.path.lexists(real):
            os.symlink(_MARK + real.lstrip("/"), path)


def _inode(path: str) -> object:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_large(tree: str) -> bool:
    """Takes a bounded time, however large the tree is."""
    left = _MOST_ENTRIES
    folders = [tree]
    while folders and left:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in islice(entries, left):
                left -= 1
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
    return not left
