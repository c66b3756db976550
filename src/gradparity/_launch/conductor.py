"""Chooses where a job's ranks run."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from gradparity._launch.contract import Job, Launcher
from gradparity._launch.local import LocalLauncher

T = TypeVar("T")


def conduct(job: Job, work: Callable[[Launcher], T]) -> T:
    """Returns `work(launcher)`."""
    __tracebackhide__ = True
    return work(LocalLauncher(job))


def default_world_size() -> int | None:
    """The size of the caller's own process group, if it has one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
