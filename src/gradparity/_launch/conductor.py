"""Chooses where a job's ranks run."""

from collections.abc import Callable
from typing import TypeVar

import torch.distributed as dist

from gradparity._launch.contract import Job, Launcher
from gradparity._launch.in_place import conduct_in_place
from gradparity._launch.local import LocalLauncher

T = TypeVar("T")


def conduct(job: Job, work: Callable[[Launcher], T]) -> T:
    """Returns `work(launcher)`.

    Where the caller is a rank of a process group, the job runs on that group: only rank 0 calls
    `work`, and every rank gets its result or its exception.
    """
    __tracebackhide__ = True
    if default_world_size() is None:
        return work(LocalLauncher(job))
    return conduct_in_place(job, work)


def default_world_size() -> int | None:
    """The size of the caller's own process group, if it has one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
