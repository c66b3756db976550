"""Passes what a rank prints on to the caller's own streams, labelled and bounded."""

import os
import sys
import threading
from contextlib import suppress

_HEAD = 1 << 17
_TAIL = 1 << 14
_LAST_LINES = 10


class Output:
    """One stream of one rank. Its start is shown as it comes, and its end when the rank stops."""

    def __init__(self, rank: int, stream: str | None, descriptor: int) -> None:
        """`stream` is the name of one in `sys`, or `None` to show nothing."""
        self._label = f"[rank {rank}] "
        self._stream = stream
        self._lock = threading.Lock()
        self._unshown = b""
        self._tail = b""
        self._total = 0
        self._reader = threading.Thread(target=self._drain, args=(descriptor,), daemon=True)
        self._reader.start()

    def relay(self) -> None:
        """Shows the whole lines so far. For the calling thread, whose output a notebook routes."""
        with self._lock:
            lines, newline, self._unshown = self._unshown.rpartition(b"\n")
        self._show(lines + newline)

    def last_lines(self) -> str:
        """For a rank that has ended."""
        self._reader.join(1)
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return "\n".join(line[:500] for line in lines[-_LAST_LINES:])

    def close(self) -> None:
        # The pipe stays open if the rank started a process in a session of its own.
        self._reader.join(1)
        with self._lock:
            head, self._unshown = self._unshown, b""
            tail, beyond_head = self._tail, self._total - _HEAD
        if beyond_head > _TAIL:
            head += f"\n... {beyond_head - _TAIL:,} bytes left out ...\n".encode()
        self._show(head + tail[-beyond_head:] if beyond_head > 0 else head)

    def _drain(self, descriptor: int) -> None:
        while chunk := os.read(descriptor, 1 << 16):
            with self._lock:
                self._unshown += chunk[: max(0, _HEAD - self._total)]
                self._tail = (self._tail + chunk)[-_TAIL:]
                self._total += len(chunk)
        os.close(descriptor)

    def _show(self, data: bytes) -> None:
        stream = getattr(sys, self._stream) if self._stream else None
        if not data or stream is None:
            return
        lines = data.decode(errors="replace").splitlines()
        # A closed or ASCII-only stream is no reason to fail a check.
        with suppress(OSError, ValueError):
            stream.write("".join(f"{self._label}{line}\n" for line in lines))
            stream.flush()
