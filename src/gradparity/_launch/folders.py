"""The private folders of one run."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gradparity._errors import WorkerError

SHARED_MEMORY = Path("/dev/shm")
_ROOM_NEEDED = 1 << 20


@dataclass(frozen=True)
class Folders:
    """`run` holds the store, the stacks and the monitor's files; `depot` holds large tensors."""

    run: Path
    depot: Path | None

    @property
    def paths(self) -> list[str]:
        return [str(folder) for folder in (self.run, self.depot) if folder is not None]

    def stack_file(self, rank: int) -> Path:
        return self.run / f"stack-{rank}"


@contextmanager
def private_folders() -> Iterator[Folders]:
    with ExitStack() as stack:
        run = _make(stack, None) or _make(stack, SHARED_MEMORY)
        if run is None:
            raise WorkerError(
                "The ranks cannot start, since the temporary folder is full or cannot be written "
                "to. Free some space in it, or point TMPDIR at another folder."
            )
        yield Folders(run, _make(stack, SHARED_MEMORY))


def is_full(folder: Path, needed: int = _ROOM_NEEDED) -> bool:
    usage = shutil.disk_usage(folder)
    # A file system with no limit reports a size of zero.
    return usage.total > 0 and usage.free < needed


def remove(paths: list[str]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


def _make(stack: ExitStack, parent: Path | None) -> Path | None:
    with suppress(OSError):
        folder = tempfile.mkdtemp(prefix="gradparity-", dir=parent)
        stack.callback(remove, [folder])
        if not is_full(Path(folder)):
            return Path(folder).absolute()
    return None
