"""Messages between the ranks of a job that runs in place."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch.distributed as dist

from gradparity._launch import compat
from gradparity._launch.transport import from_bytes, to_bytes

# A TCPStore refuses values over 8 MiB.
_CHUNK = 4 << 20
_SHORTEST_PAUSE = 0.0005
_LONGEST_PAUSE = 0.05
_PAUSE_PER_SECOND_WAITED = 0.05


@dataclass
class StoreChannel:
    """Ordered messages between ranks through a store, which needs no group and no shared disk."""

    store: Any
    rank: int
    job: int
    _sent: Counter[int] = field(default_factory=Counter)
    _read: Counter[int] = field(default_factory=Counter)

    def send(self, receiver: int, value: object) -> None:
        key = self._key(self.rank, receiver, self._sent[receiver])
        data = to_bytes(value)
        starts = range(0, len(data), _CHUNK)
        for index, start in enumerate(starts):
            self.store.set(f"{key}/{index}", data[start : start + _CHUNK])
        self.store.set(key, str(len(starts)))
        self._sent[receiver] += 1

    def has_message(self, sender: int) -> bool:
        return bool(self.store.check([self._key(sender, self.rank, self._read[sender])]))

    def wait(self, sender: int, seconds: float) -> bool:
        return any(self.has_message(sender) for _ in polling(seconds))

    def read(self, sender: int) -> Any:
        key = self._key(sender, self.rank, self._read[sender])
        self._read[sender] += 1
        chunks = [self._pop(f"{key}/{index}") for index in range(int(self._pop(key)))]
        return from_bytes(b"".join(chunks))

    def _pop(self, key: str) -> bytes:
        value: bytes = self.store.get(key)
        self.store.delete_key(key)
        return value

    def _key(self, sender: int, receiver: int, number: int) -> str:
        return f"gradparity/{self.job}/{sender}>{receiver}/{number}"


@contextmanager
def open_channel() -> Iterator[StoreChannel]:
    store = compat.connect_to_default_store()
    rank = dist.get_rank()
    job = store.add(f"gradparity/jobs/{rank}", 1)
    channel = StoreChannel(store, rank, job)
    path = compat.file_behind(store)
    if not path:
        yield channel
        return
    # A FileStore only ever grows, so the messages go through another one beside it.
    beside = Path(f"{path}.gradparity-{job}")
    size = dist.get_world_size()
    channel.store = compat.file_store(str(beside), size)
    try:
        yield channel
    finally:
        channel.store = None
        # torch leaves the file behind if two ranks let go of it at the same moment.
        if store.add(f"gradparity/{job}/left", 1) == size:
            beside.unlink(missing_ok=True)


def polling(seconds: float) -> Iterator[float]:
    """Yields the time that has passed, ever less often, until `seconds` have."""
    start = time.monotonic()
    yield 0.0
    while (elapsed := time.monotonic() - start) < seconds:
        time.sleep(min(_LONGEST_PAUSE, _SHORTEST_PAUSE + elapsed * _PAUSE_PER_SECOND_WAITED))
        yield elapsed
