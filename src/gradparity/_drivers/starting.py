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
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.distributed import distributed_c10d

from gradparity._drivers.compat import wrap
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


def join_our_ranks(ctx: Context) -> dict[Any, Any]:
    """Returns the functions that it has replaced, each with its replacement."""
    environment = dict(os.environ)
    wrap(distributed_c10d, "rendezvous", partial(_at_our_store, ctx, environment))
    on_our_ranks = partial(_lightning_on_our_ranks, ctx, environment)
    sys.meta_path.insert(0, _AfterImport(_LIGHTNING, on_our_ranks))
    for name in _LIGHTNING.keys() & sys.modules.keys():
        on_our_ranks(sys.modules[name])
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
    if nprocs != ctx.world_size:
        raise RuntimeError(
            f"The program starts {counted(nprocs, 'worker')}, but this run has "
            f"{counted(ctx.world_size, 'rank')}. {_FOLLOW_THE_CHECK} If it counts the GPUs, "
            "check it on the CPU."
        )
    fn(ctx.rank, *args)
    return None if join else SimpleNamespace(join=lambda *args, **kwargs: True)


def _at_our_store(ctx: Context, environment: Mapping[str, str], rendezvous: Any) -> Any:
    """The two sides run at once, and would meet at any address that the program has chosen."""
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
