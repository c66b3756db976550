"""The life of a rank that the launcher started, forked or fresh."""

from __future__ import annotations

import faulthandler
import os
import random
import signal
import socket
import sys
from collections import deque
from contextlib import nullcontext, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from gradparity._launch import wire
from gradparity._launch.compat import file_store
from gradparity._launch.failures import Failure
from gradparity._launch.orders import Done, Order, Ready
from gradparity._launch.parcels import as_original, pack, unpack
from gradparity._launch.pickling import load_arguments
from gradparity._launch.preloading import worth_preloading
from gradparity._launch.rank_warnings import divert_warnings
from gradparity._launch.shipping import collect, ship
from gradparity._mesh import Context

_MESSAGES_AHEAD = 16
_BYTES_AHEAD = 8 << 20
# The caller keeps the time. A collective must outwait a peer that the caller is holding back.
_GROUP_TIMEOUT = timedelta(days=1)


def serve(channel: socket.socket) -> None:
    """Carries out one order, then waits to be killed. Returns only if the caller has gone.

    A rank that left by itself would make its peers raise "connection closed", and tearing down a
    process group can deadlock.
    """
    with suppress(ConnectionError):
        outcome = _attempt(wire.receive(channel), channel)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        wire.send(channel, outcome)
        while channel.recv(4096):
            pass


def _attempt(order: Order, channel: socket.socket) -> Done | Failure:
    inherited = set(sys.modules)
    try:
        _run(order, channel)
    except BaseException as error:
        return Failure.of(error, order.rank)
    return Done(worth_preloading(name for name in tuple(sys.modules) if name not in inherited))


def _run(order: Order, channel: socket.socket) -> None:
    _prepare_process(order)
    context = _join_group(order)
    arguments = load_arguments(order.arguments)
    program, monitor, payload = unpack(collect([order.task])[0], as_original)
    wire.send(channel, Ready())
    outbox = _Outbox(channel, order)
    with monitor.on_rank(order.folders.run, order.rank) if monitor else nullcontext():
        program(context, arguments, payload, outbox.send)


def _prepare_process(order: Order) -> None:
    stacks = os.open(order.folders.stack_file(order.rank), os.O_WRONLY | os.O_CREAT, 0o600)
    faulthandler.enable(stacks)
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR2, stacks)
    order.surroundings.adopt(order.variables)
    if order.diverts_warnings:
        divert_warnings(order.folders.run, order.rank)
    torch.set_num_threads(order.threads)
    # Forks share their generators' state, which would hide a missing broadcast.
    random.seed()
    torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _join_group(order: Order) -> Context:
    rank, layout, device = order.rank, order.layout, order.device
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # DeviceMesh picks a GPU by its own rule unless CUDA is initialised.
        torch.cuda.init()
    # Unlike a TCPStore, a file needs no port and no name look-up, and other users cannot reach it.
    store = file_store(str(order.folders.run / "store"), layout.world_size)
    store.set_timeout(_GROUP_TIMEOUT)
    dist.init_process_group(
        order.backend, store=store, rank=rank, world_size=layout.world_size, timeout=_GROUP_TIMEOUT
    )
    shape, names = tuple(layout.axes.values()), tuple(layout.axes)
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    return Context(rank, layout.world_size, layout.dp_rank(rank), layout.dp_size, device, mesh)


class _Outbox:
    """Sends messages, and holds the rank back while the caller has too many yet to take."""

    def __init__(self, channel: socket.socket, order: Order) -> None:
        self._channel = channel
        self._depot = order.folders.depot
        self._round = 0
        self._untaken: deque[int] = deque()

    def send(self, message: object) -> None:
        while len(self._untaken) >= _MESSAGES_AHEAD or sum(self._untaken) > _BYTES_AHEAD:
            wire.read_exactly(self._channel, 1)
            self._untaken.popleft()
        shipment = ship(pack(message), self._depot, self._round)
        wire.send(self._channel, shipment)
        self._untaken.append(shipment.nbytes)
        self._round += 1
