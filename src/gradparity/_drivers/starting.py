"""Lets a program that starts its own workers, or chooses its own port, run on our ranks.

Each rank runs the whole program, and is then the one worker that has its number.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from importlib.machinery import PathFinder
from multiprocessing.process import BaseProcess
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.distributed import distributed_c10d

from gradparity._drivers.compat import mark_as_ended, work_of, wrap
from gradparity._launch.pickling import is_users_code
from gradparity._mesh import Context
from gradparity._wording import counted

_FOLLOW_THE_CHECK = (
    "Let that number follow the check: give it as the argument {ranks} to the gradparity "
    "command, or as ctx.world_size."
)
# The module that defines each class whose `devices=` says how many processes to start.
_LIGHTNING = {
    "lightning.pytorch.trainer.trainer": "Trainer",
    "pytorch_lightning.trainer.trainer": "Trainer",
    "lightning.fabric.fabric": "Fabric",
    "lightning_fabric.fabric": "Fabric",
}
_JOINING = frozenset({"init_process_group", "init_device_mesh"})


def join_our_ranks(ctx: Context) -> dict[Any, Any]:
    """Patches the ways to start and join workers. Returns each function with its replacement."""
    environment = dict(os.environ)
    wrap(distributed_c10d, "rendezvous", partial(_at_our_store, ctx, environment))
    on_our_ranks = partial(_lightning_on_our_ranks, ctx, environment)
    sys.meta_path.insert(0, _AfterImport(_LIGHTNING, on_our_ranks))
    for name in _LIGHTNING.keys() & sys.modules.keys():
        on_our_ranks(sys.modules[name])
    wrap(BaseProcess, "start", partial(_starting_own_worker, ctx))
    replaced = {}
    for name in ("spawn", "start_processes"):
        original = getattr(torch.multiprocessing, name)
        replaced[original] = partial(_run_own_worker, ctx)
        setattr(torch.multiprocessing, name, replaced[original])
        setattr(sys.modules["torch.multiprocessing.spawn"], name, replaced[original])
    return replaced


def _run_own_worker(
    ctx: Context,
    fn: Callable[..., Any],
    args: Any = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> Any:
    _require_a_worker_for_each_rank(ctx, nprocs)
    fn(ctx.rank, *args)
    return None if join else SimpleNamespace(join=lambda *args, **kwargs: True)


def _require_a_worker_for_each_rank(ctx: Context, workers: int) -> None:
    if workers != ctx.world_size:
        raise RuntimeError(
            f"The program starts {counted(workers, 'worker')}, but this run has "
            f"{counted(ctx.world_size, 'rank')}. {_FOLLOW_THE_CHECK} If it counts the GPUs, "
            "check it on the CPU."
        )


def _starting_own_worker(ctx: Context, start: Any) -> Any:
    """For a program that starts a `multiprocessing.Process` for each rank, in their order."""
    workers: list[Any] = []

    def on_join() -> int:
        _require_a_worker_for_each_rank(ctx, len(workers))
        return 0

    def start_or_run(process: Any) -> None:
        if not _joins_a_group(work_of(process)):
            start(process)
            return
        if len(workers) == ctx.rank:
            process.run()
        workers.append(process)
        mark_as_ended(process, on_join)

    return start_or_run


def _joins_a_group(function: Any) -> bool:
    """Tells a worker from a helper, such as one that prepares data, by the names in its code."""
    seen: set[object] = set()
    waiting = [function]
    while waiting:
        value = waiting.pop()
        if isinstance(value, partial | MethodType):
            waiting.append(value.func if isinstance(value, partial) else value.__func__)
        elif isinstance(value, type) and is_users_code(value) and value not in seen:
            seen.add(value)
            waiting += vars(value).values()
        elif isinstance(value, FunctionType) and is_users_code(value) and value not in seen:
            seen.add(value)
            names = value.__code__.co_names
            if not _JOINING.isdisjoint(names):
                return True
            # A name may be a global, or an attribute of a module that the function names.
            found = [value.__globals__.get(name) for name in names]
            waiting += found
            for module in found:
                if type(module) is ModuleType:
                    waiting += [vars(module).get(name) for name in names]
    return False


def _at_our_store(ctx: Context, environment: Mapping[str, str], rendezvous: Any) -> Any:
    """Redirects the rendezvous to this run's store.

    The two sides run at once, and would meet at any address that the program has chosen.
    """
    address = {name: environment[name] for name in ("MASTER_ADDR", "MASTER_PORT")}

    def redirected(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
        rank = int(os.environ.get("RANK", ctx.rank)) if rank == -1 else rank
        if world_size == -1:
            world_size = int(os.environ.get("WORLD_SIZE", ctx.world_size))
        if (rank, world_size) != (ctx.rank, ctx.world_size):
            raise RuntimeError(
                f"The program joins a process group as rank {rank} of {world_size}, but this is "
                f"rank {ctx.rank} of {ctx.world_size}. {_FOLLOW_THE_CHECK}"
            )
        os.environ.update(address)
        return rendezvous("env://", rank, world_size, **kwargs)

    return redirected


def _lightning_on_our_ranks(ctx: Context, environment: Mapping[str, str], module: Any) -> None:
    ours: dict[str, Any] = {
        "devices": int(environment["LOCAL_WORLD_SIZE"]),
        "num_nodes": int(environment["GROUP_WORLD_SIZE"]),
    }
    if ctx.device.type == "cpu":
        ours["accelerator"] = "cpu"

    def wrapper(initialise: Any) -> Any:
        @wraps(initialise)
        def on_our_ranks(trainer: Any, *args: Any, **kwargs: Any) -> None:
            initialise(trainer, *args, **kwargs | ours)

        return on_our_ranks

    wrap(getattr(module, _LIGHTNING[module.__name__]), "__init__", wrapper)


@dataclass
class _AfterImport:
    """A finder that imports nothing by itself. It is told when one of these modules has run."""

    names: Mapping[str, str]
    notify: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in self.names else None
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_notify(module: ModuleType) -> None:
            execute(module)
            self.notify(module)

        spec.loader.exec_module = execute_and_notify
        return spec
