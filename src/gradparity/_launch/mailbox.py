"""Ordered messages between ranks through their store, which needs no group and no shared disk."""

import io
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gradparity._launch import wire
from gradparity._launch.compat import connect_to_default_store

# A TCPStore refuses values over 8 MiB.
_CHUNK = 4 << 20


class Mailbox:
    """One rank's mailbox for one job. A message that has been read leaves nothing in the store."""

    def __init__(self, rank: int) -> None:
        self._store = connect_to_default_store()
        self._rank = rank
        self._job = self._store.add(f"gradparity/jobs/{rank}", 1)
        self._sent: Counter[int] = Counter()
        self._read: Counter[int] = Counter()

    def send(self, receiver: int, value: object) -> None:
        key = self._key(self._rank, receiver, self._sent[receiver])
        data = to_bytes(value)
        starts = range(0, len(data), _CHUNK)
        for index, start in enumerate(starts):
            self._store.set(f"{key}/{index}", data[start : start + _CHUNK])
        self._store.set(key, str(len(starts)))
        self._sent[receiver] += 1

    def has_mail(self, sender: int) -> bool:
        return bool(self._store.check([self._key(sender, self._rank, self._read[sender])]))

    def wait(self, sender: int, seconds: float) -> bool:
        return any(self.has_mail(sender) for _ in polling(seconds))

    def read(self, sender: int) -> Any:
        key = self._key(sender, self._rank, self._read[sender])
        self._read[sender] += 1
        chunks = [self._pop(f"{key}/{index}") for index in range(int(self._pop(key)))]
        return from_bytes(b"".join(chunks))

    def _pop(self, key: str) -> bytes:
        value: bytes = self._store.get(key)
        self._store.delete_key(key)
        return value

    def _key(self, sender: int, receiver: int, number: int) -> str:
        return f"gradparity/{self._job}/{sender}>{receiver}/{number}"


def polling(seconds: float) -> Iterator[float]:
    """Yields the time that has passed, ever less often, until `seconds` have."""
    start = time.monotonic()
    yield 0.0
    while (elapsed := time.monotonic() - start) < seconds:
        time.sleep(min(0.05, 0.0005 + elapsed / 20))
        yield elapsed


def to_bytes(value: object) -> bytes:
    return b"".join(wire.encode(value))


def from_bytes(data: bytes) -> Any:
    file = io.BytesIO(data)
    return wire.decode(lambda size: bytearray(file.read(size)))
