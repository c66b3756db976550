"""The life of a process that the launcher started, forked or fresh, and what it is told."""

from __future__ import annotations

import faulthandler
import gc
import os
import random
import signal
import socket
import sys
import warnings
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gradparity._files.guard import Confinement
from gradparity._launch import compat
from gradparity._launch.failures import RankFailure, divert_warnings
from gradparity._launch.isolation import Surroundings
from gradparity._launch.leftovers import Leftovers, finish_open_files
from gradparity._launch.module_state import ModuleAdopter
from gradparity._launch.pickling import load_arguments
from gradparity._launch.preloading import worth_preloading
from gradparity._launch.processes import Folders, adopt_orphans, receive, send
from gradparity._launch.transport import (
    Message,
    as_original,
    open_messages,
    pack,
    to_message,
    unpack,
    unseal,
)
from gradparity._mesh import Context, Layout

_MESSAGES_AHEAD = 16
_BYTES_AHEAD = 8 << 20
# The caller keeps the time. A collective must outwait a peer that the caller is holding back.
_GROUP_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class RankSpec:
    """All that a rank needs. What refers to user code stays pickled until the rank is set up."""

    rank: int
    layout: Layout
    device: torch.device
    backend: str | None
    """`None` for a process that joins no group of ours."""
    threads: int
    folders: Folders
    surroundings: Surroundings
    variables: Mapping[str, str]
    arguments: bytes
    modules: dict[str, bytes]
    task: Message
    diverts_warnings: bool
    may_be_kept: bool
    confinement: Confinement | None
    sends_on_gpu: bool


class Ready(NamedTuple):
    """The rank has joined the process group and is about to run its program."""


class Reserve(NamedTuple):
    """The next message needs a block of this size. The caller replies with `Reserved`."""

    size: int


class Reserved(NamedTuple):
    handle: bytes | None


class Missed(NamedTuple):
    """An entry of one of the user's modules is not as it is in the caller."""

    name: str


class Done(NamedTuple):
    """The program has returned. `imported` lists what the fork server could have imported."""

    imported: list[str]


class Reusable(NamedTuple):
    """Follows `Done` from a rank that may be kept. `leftover` is what rules that out."""

    leftover: str | None


def serve(channel: socket.socket) -> None:
    """Runs programs as they come, until it is killed. Returns only if the caller has gone.

    A rank that left by itself would make its peers raise "connection closed", and tearing down a
    process group can deadlock.
    """
    process = _Process(channel)
    with suppress(ConnectionError):
        while True:
            # The caller's word on the last messages of the program before may come first.
            if isinstance(spec := receive(channel), RankSpec):
                process.serve(spec)


@dataclass
class _Process:
    """What lasts from one program to the next, in a rank that is kept."""

    channel: socket.socket
    _meshes: dict[object, DeviceMesh] = field(default_factory=dict)
    _adopter: ModuleAdopter | None = None
    _leftovers: Leftovers = field(default_factory=Leftovers)

    def serve(self, spec: RankSpec) -> None:
        # A count, since touching each name would make a fork copy its page.
        inherited = len(sys.modules)
        compiler = compat.read_compiler_settings() if spec.may_be_kept else {}
        outcome: Done | RankFailure
        try:
            with warnings.catch_warnings():
                self._run(spec)
        except BaseException as error:
            outcome = RankFailure.of(error, spec.rank)
        else:
            new = list(islice(reversed(sys.modules), max(len(sys.modules) - inherited, 0)))
            outcome = Done(worth_preloading(reversed(new)))
        finish_open_files()
        send(self.channel, outcome)
        if spec.may_be_kept and isinstance(outcome, Done):
            # While the caller judges the last step, and builds the next reference.
            compat.write_compiler_settings(compiler)
            torch.set_default_device(None)
            gc.collect()
            has_patched = self._adopter is not None and self._adopter.has_patched
            send(
                self.channel,
                Reusable("the test's patch" if has_patched else self._leftovers.find()),
            )

    def _run(self, spec: RankSpec) -> None:
        is_first = self._adopter is None
        _prepare_process(spec)
        context = self._join_group(spec, is_first)
        if spec.may_be_kept and is_first:
            self._leftovers.before_check()
            gc.freeze()  # or each collection would walk all the imports
        compat.write_default_device(spec.surroundings.default_device)
        if self._adopter is None:
            callers = {name: spec.surroundings.environment.get(name) for name in spec.variables}
            report = partial(_report_missed, self.channel, os.getpid())
            self._adopter = ModuleAdopter({}, callers, report)
        self._adopter.states = spec.modules
        self._adopter.install()
        arguments = load_arguments(spec.arguments)
        program, monitor, payload = unseal(spec.task, as_original)
        if spec.may_be_kept:
            self._leftovers.before_check()
        send(self.channel, Ready())
        outbox = Outbox(self.channel, spec.folders, spec.layout.world_size > 1, spec.sends_on_gpu)
        with monitor.on_rank(spec.folders.run, spec.rank) if monitor else nullcontext():
            program(context, arguments, payload, outbox)

    def _join_group(self, spec: RankSpec, is_first: bool) -> Context:
        rank = spec.rank
        layout = spec.layout
        size = spec.layout.world_size
        compat.set_default_group_timeout(_GROUP_TIMEOUT)
        if spec.backend is not None and is_first:
            # Unlike a TCPStore, a file needs no port, and other users cannot reach it.
            store = compat.file_store(str(spec.folders.run / "store"), size)
            store.set_timeout(_GROUP_TIMEOUT)
            dist.init_process_group(spec.backend, store=store, rank=rank, world_size=size)
        axes = tuple(layout.axes.items())
        if spec.backend is not None and axes not in self._meshes:
            shape = tuple(layout.axes.values())
            names = tuple(layout.axes)
            self._meshes[axes] = init_device_mesh(spec.device.type, shape, mesh_dim_names=names)
        mesh = self._meshes.get(axes)
        return Context(rank, size, layout.dp_rank(rank), layout.dp_size, spec.device, mesh)


def _report_missed(channel: socket.socket, pid: int, name: str) -> None:
    if os.getpid() == pid:  # A DataLoader's worker must not write into the rank's frames.
        send(channel, Missed(name))


def _prepare_process(spec: RankSpec) -> None:
    # faulthandler holds the file, and so closes that of an earlier program.
    stacks = spec.folders.stack_file(spec.rank).open("wb", buffering=0)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR2, stacks)
    spec.surroundings.adopt(spec.variables)
    adopt_orphans()
    # Before any module of the user's is imported, and before any thread starts.
    if spec.confinement is not None:
        spec.confinement.enter(spec.folders.paths)
    if spec.diverts_warnings:
        divert_warnings(spec.folders.run, spec.rank)
    torch.set_num_threads(spec.threads)
    # Forks share their generators' state, which would hide a missing broadcast.
    random.seed()
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if spec.device.type == "cuda":
        torch.cuda.set_device(spec.device)
        # DeviceMesh picks a GPU by its own rule unless CUDA is initialised.
        torch.cuda.init()
        torch.cuda.seed()
        compat.settle_attention_order(spec.device)


def is_too_far_ahead(sizes: Collection[int]) -> bool:
    """Takes those of the messages that the caller has yet to take."""
    return len(sizes) >= _MESSAGES_AHEAD or sum(sizes) > _BYTES_AHEAD


@dataclass
class Outbox:
    """A program's `emit`. It holds the rank back while the caller has too much yet to take.

    The caller sends `None` for each message that it takes, and a `Message` for each answer.
    """

    channel: socket.socket
    folders: Folders
    has_peers: bool
    sends_on_gpu: bool
    _round: int = 0
    _untaken: deque[int] = field(default_factory=deque)

    def __call__(self, event: object) -> None:
        while is_too_far_ahead(self._untaken):
            self._await_taking()
        round_ = self._round if self.has_peers else None
        reserve = self._reserve if self.sends_on_gpu else None
        message = to_message(pack(event), self.folders.shared, round_, reserve)
        send(self.channel, message)
        self._untaken.append(message.nbytes)
        self._round += 1

    def ask(self, event: object) -> Any:
        """Emits `event`, and waits for the caller's `answer` to it."""
        self(event)
        while self._untaken:
            self._await_taking()
        return unpack(open_messages([receive(self.channel)], self.folders.shared)[0])

    def _reserve(self, size: int) -> bytes | None:
        send(self.channel, Reserve(size))
        while not isinstance(reply := receive(self.channel), Reserved):
            self._untaken.popleft()
        return reply.handle

    def _await_taking(self) -> None:
        receive(self.channel)
        self._untaken.popleft()
