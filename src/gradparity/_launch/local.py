"""Starts fresh ranks on this machine, or takes those that an earlier check has kept."""

from __future__ import annotations

import atexit
import copy
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradparity._files.guard import Confinement
from gradparity._launch.contract import Job, Program
from gradparity._launch.devices import Placement, callers_device, place_ranks, threads_per_rank
from gradparity._launch.failures import describe_warnings
from gradparity._launch.forking import ForkServer, start_fork_servers, with_hash_seed
from gradparity._launch.isolation import Surroundings
from gradparity._launch.local_ranks import LocalRanks
from gradparity._launch.module_state import capture_modules
from gradparity._launch.pickling import SourceFiles, dump_arguments, unpicklable
from gradparity._launch.preloading import import_settings
from gradparity._launch.processes import (
    Ends,
    Folders,
    FreshProcess,
    Process,
    free_port,
)
from gradparity._launch.rank import RankSpec
from gradparity._launch.transport import (
    Message,
    seal,
    to_bytes,
)
from gradparity._mesh import Layout

_KEPT_WORLDS = 2
_READ_BY_BACKENDS = ("NCCL_", "GLOO_", "CUBLAS", "CUDNN", "NVIDIA_")


class Unconfirmed(BaseException):
    """Something went wrong on ranks that were kept. Only fresh ones can say whether it is real.

    It is no `Exception`, so that it passes through the work, which would take it for a verdict.
    """


@dataclass
class LocalLauncher:
    job: Job
    device: torch.device
    threads: int
    placement: Placement
    backend: str | None
    surroundings: Surroundings
    pickled_arguments: bytes
    modules: dict[str, bytes]
    label: str = "rank {}"
    """What stands before each line that a rank prints."""
    notes: list[str] = field(default_factory=list)
    takes_kept_ranks: bool = True
    _has_run: bool = False
    _was_warm: bool = False

    @classmethod
    def prepare(cls, job: Job, joins_group: bool = True) -> LocalLauncher:
        """Takes the caller's state as it is now, before the reference has changed any of it."""
        __tracebackhide__ = True
        size = job.layout.world_size
        env = job.options.env
        backend = _choose_backend(job) if joins_group else None
        surroundings = Surroundings.capture(env)
        sources = SourceFiles()
        arguments, code = dump_arguments(job.arguments, sources)
        if not job.options.fresh_interpreters:
            # They import while the caller prepares.
            start_fork_servers(surroundings.environment, size)
        device = callers_device(job.device)
        placement = place_ranks(size, device, env)
        threads = threads_per_rank(size, torch.get_num_threads(), env)
        modules = capture_modules(code, sources, job.options.timeout)
        launcher = cls(job, device, threads, placement, backend, surroundings, arguments, modules)
        if placement.shares_gpus and "nccl" in (backend or "nccl"):
            launcher.notes.append(placement.sharing_note())
        return launcher

    def for_layout(self, layout: Layout) -> LocalLauncher:
        """For other ranks of the same job. Its notes go into this one's."""
        placement = place_ranks(layout.world_size, self.device, self.job.options.env)
        if placement.shares_gpus and not self.placement.shares_gpus:
            self.notes.append(placement.sharing_note())
        job = replace(self.job, layout=layout, monitor=copy.copy(self.job.monitor))
        return replace(self, job=job, placement=placement, _has_run=False)

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self.job.arguments

    @contextmanager
    def start(
        self,
        program: Program,
        payloads: Sequence[Any],
        variables: Callable[[int], Mapping[str, str]] = lambda rank: {},
        confinement: Confinement | None = None,
    ) -> Iterator[LocalRanks]:
        """`variables(rank)` go on top of the placement's."""
        __tracebackhide__ = True
        try:
            tasks = [seal((program, self.job.monitor, payload)) for payload in payloads]
        except Exception as error:
            raise unpicklable("inputs", error) from None
        port = free_port()
        is_repeat = self._has_run
        self._has_run = True
        if is_repeat and self._was_warm:
            raise Unconfirmed
        key = None if is_repeat else self._key_for_keeping()
        kept = _kept.take(key) if self.takes_kept_ranks else None
        self._was_warm = kept is not None
        ranks = kept or LocalRanks.open(self.job)
        try:
            folders = ranks.begin(self.job, self.device, may_be_kept=key is not None)
            # Asked once: a fork server cannot answer while it forks.
            servers = self._fork_servers() if kept is None else []
            for rank, task in enumerate(tasks):
                rank_variables = {**self.placement.variables(rank, port), **variables(rank)}
                rank_variables.update(self.job.options.env)
                spec = self._spec(rank, task, folders, rank_variables, key is not None, confinement)
                # Joined into a copy, since the caller may write to the batches from here on.
                if kept is None:
                    label = None if is_repeat else self.label.format(rank)
                    ranks.add(to_bytes(spec), self._starter(spec, servers[rank]), label)
                else:
                    ranks.send(rank, to_bytes(spec))
            yield ranks
            # Before the ranks are stopped, upon which the fork server removes their folders.
            if not is_repeat:
                notes = [*ranks.describe_missed(), *describe_warnings(folders.run)]
                self.notes += [note for note in notes if note not in self.notes]
        except BaseException as error:
            ranks.show_held_output()
            ranks.stop()
            if self._was_warm and isinstance(error, Exception):
                raise Unconfirmed from None
            raise
        if key is not None and ranks.are_done:
            ranks.rest()
            _kept.put(key, ranks)
        else:
            ranks.stop()

    def _key_for_keeping(self) -> object:
        """All that a running rank cannot change. `None` for ranks that are not to be kept."""
        if not self.job.reuses_ranks or self.backend is None:
            return None
        around = self.surroundings
        environment = {
            k: v for k, v in around.environment.items() if k.startswith(_READ_BY_BACKENDS)
        }
        settings = import_settings(around.environment), environment, dict(self.job.options.env)
        return (
            self.placement,
            self.backend,
            settings,
            around.path,
            self.job.options.fresh_interpreters,
        )

    def _spec(
        self,
        rank: int,
        task: Message,
        folders: Folders,
        variables: Mapping[str, str],
        may_be_kept: bool,
        confinement: Confinement | None,
    ) -> RankSpec:
        return RankSpec(
            rank=rank,
            layout=self.job.layout,
            device=self.placement.device(rank),
            backend=self.backend,
            threads=self.threads,
            folders=folders,
            surroundings=self.surroundings,
            variables=variables,
            arguments=self.pickled_arguments,
            modules=self.modules,
            task=task,
            diverts_warnings=self.job.notes_warnings,
            may_be_kept=may_be_kept,
            confinement=confinement,
            # Where peer access is broken, a copy between two GPUs is corrupt without an error.
            sends_on_gpu=self.job.receives_on_gpu
            and self.placement.is_beside(rank, self.device, self.job.options.env),
        )

    def _fork_servers(self) -> Sequence[ForkServer | None]:
        size = self.job.layout.world_size
        if self.job.options.fresh_interpreters:
            return [None] * size
        return start_fork_servers(self.surroundings.environment, size)

    def _starter(self, spec: RankSpec, server: ForkServer | None) -> Callable[[Ends], Process]:
        environment = with_hash_seed(self.surroundings.environment, 1 + spec.rank)
        if server is not None:
            return partial(server.fork, folders=spec.folders.paths)
        return partial(FreshProcess.start, {**environment, **spec.variables}, spec.folders.paths)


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


@dataclass
class _Kept:
    """The ranks that wait for another job, most recently used last."""

    _worlds: list[tuple[object, LocalRanks]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def take(self, key: object) -> LocalRanks | None:
        with self._lock:
            index = next(
                (i for i, (kept_key, _) in enumerate(self._worlds) if kept_key == key), None
            )
            if index is None:
                return None
            ranks = self._worlds.pop(index)[1]
        with ExitStack() as unless_reusable:
            unless_reusable.callback(ranks.stop)
            if not ranks.are_reusable():
                return None
            unless_reusable.pop_all()
        return ranks

    def put(self, key: object, ranks: LocalRanks) -> None:
        with self._lock:
            self._worlds.append((key, ranks))
        self.stop(but=_KEPT_WORLDS)

    def stop(self, but: int = 0) -> None:
        with self._lock:
            while len(self._worlds) > but:
                self._worlds.pop(0)[1].stop()

    def disown(self) -> None:
        """In a fork of the caller, whose ranks and folders these still are."""
        _disowned.append(self._worlds)
        self._worlds = []
        self._lock = threading.Lock()


_kept = _Kept()
_disowned: list[object] = []  # Freeing them would remove their folders.
stop_kept_ranks = _kept.stop
atexit.register(stop_kept_ranks)
os.register_at_fork(after_in_child=_kept.disown)
