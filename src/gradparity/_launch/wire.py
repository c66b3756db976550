"""Frames on a stream socket: a pickle, then the large buffers that it refers to."""

import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

_HEADER = struct.Struct("!QQ")
_LARGE_BUFFER = 1 << 16


def encode(value: object) -> list[bytes | memoryview]:
    """The pieces of one frame. Large buffers are not copied, so they must not change until sent."""
    large: list[memoryview] = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _LARGE_BUFFER:
            large.append(view)
        return view.nbytes < _LARGE_BUFFER

    body = pickle.dumps(value, protocol=5, buffer_callback=stays_in_band)
    sizes = struct.pack(f"!{len(large)}Q", *(view.nbytes for view in large))
    return [_HEADER.pack(len(body), len(large)) + sizes + body, *large]


def decode(read: Callable[[int], bytearray]) -> Any:
    length, count = _HEADER.unpack(read(_HEADER.size))
    sizes = struct.unpack(f"!{count}Q", read(8 * count))
    body = read(length)
    return pickle.loads(body, buffers=[read(size) for size in sizes])


def send(channel: socket.socket, value: object) -> None:
    for piece in encode(value):
        channel.sendall(piece)


def receive(channel: socket.socket) -> Any:
    """The next frame. Raises `ConnectionError` when the other end has gone."""
    return decode(lambda size: read_exactly(channel, size))


def read_exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = channel.recv_into(rest)
        if count == 0:
            raise ConnectionError("The other end closed the channel.")
        rest = rest[count:]
    return data
