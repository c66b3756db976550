"""The launcher that starts fresh ranks on this machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradparity._launch import placement, wire
from gradparity._launch.contract import Job, Program, Ranks
from gradparity._launch.folders import Folders, private_folders
from gradparity._launch.forking import template_for
from gradparity._launch.orders import Order, Surroundings
from gradparity._launch.parcels import pack
from gradparity._launch.pickling import dump_arguments, unpicklable
from gradparity._launch.processes import Ends, FreshProcess, Process
from gradparity._launch.rank_warnings import describe_warnings
from gradparity._launch.shipping import Shipment, ship
from gradparity._launch.watching import WatchedRanks


class LocalLauncher:
    def __init__(self, job: Job) -> None:
        __tracebackhide__ = True
        size, env = job.layout.world_size, job.options.env
        self._job = job
        self.arguments, self.shares_process = job.arguments, False
        self.device = torch.device(
            f"cuda:{torch.cuda.current_device()}" if job.device == "cuda" else "cpu"
        )
        self._backend = _choose_backend(job)
        self._arguments = dump_arguments(job.arguments)
        self._surroundings = Surroundings.capture(env)
        self._gpus = placement.assign_gpus(size, _count_gpus(job)) if job.device == "cuda" else None
        self.threads = placement.threads_per_rank(size, torch.get_num_threads(), env)
        note = placement.sharing_note(self._gpus) if self._gpus else None
        self.notes = [note] if note and "nccl" in self._backend else []
        self._has_run = False
        # Started now, so that it imports while the caller prepares.
        self._template = None
        if not job.options.fresh_interpreters:
            self._template = template_for(self._surroundings.environment)

    @contextmanager
    def start(self, program: Program, payloads: Sequence[Any]) -> Iterator[Ranks]:
        __tracebackhide__ = True
        try:
            parcels = [pack((program, self._job.monitor, payload)) for payload in payloads]
        except Exception as error:
            raise unpicklable("inputs", error) from None
        port, is_repeat, self._has_run = placement.free_port(), self._has_run, True
        with private_folders() as folders:
            ranks = WatchedRanks(self._job, folders, muted=is_repeat)
            try:
                for rank, parcel in enumerate(parcels):
                    order = self._order(rank, ship(parcel), folders, port)
                    # Joined into a copy, since the caller may write to the batches from here on.
                    ranks.add(b"".join(wire.encode(order)), self._starter(order))
                yield ranks
                # Before the ranks are stopped, upon which the template removes their folders.
                self.notes += () if is_repeat else describe_warnings(folders.run)
            finally:
                ranks.stop()

    def _order(self, rank: int, task: Shipment, folders: Folders, port: int) -> Order:
        layout, gpus = self._job.layout, self._gpus
        variables = placement.rank_variables(rank, layout.world_size, gpus, port)
        return Order(
            rank=rank,
            layout=layout,
            device=torch.device("cuda", gpus[rank]) if gpus else torch.device("cpu"),
            backend=self._backend,
            threads=self.threads,
            folders=folders,
            surroundings=self._surroundings,
            variables={**variables, **self._job.options.env},
            arguments=self._arguments,
            task=task,
            diverts_warnings=self._job.notes_warnings,
        )

    def _starter(self, order: Order) -> Callable[[Ends], Process]:
        if self._template is not None and self._template.is_spent:
            self._template = template_for(self._surroundings.environment)
        if self._template is not None:
            return partial(self._template.fork, folders=order.folders.paths)
        environment = {**self._surroundings.environment, **order.variables}
        return partial(FreshProcess, environment=environment, paths=order.folders.paths)


def _choose_backend(job: Job) -> str:
    backend = job.options.backend or ("nccl" if job.device == "cuda" else "gloo")
    if backend in ("gloo", "nccl") and not dist.is_backend_available(backend):
        raise ValueError(
            f"This build of torch has no {backend} backend. Install one that has, or choose "
            "another device or Options(backend=...)."
        )
    if backend == "nccl" and job.device == "cpu":
        raise ValueError("Options(backend='nccl') needs device='cuda'; on the CPU, use 'gloo'.")
    return backend


def _count_gpus(job: Job) -> int:
    visible = job.options.env.get("CUDA_VISIBLE_DEVICES")
    return torch.cuda.device_count() if visible is None else len(visible.split(","))
