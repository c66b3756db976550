"""One rank as the caller sees it: its process, its messages and its output."""

from __future__ import annotations

import os
import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

from gradparity._launch import wire
from gradparity._launch.failures import Failure
from gradparity._launch.forking import preload_next_time
from gradparity._launch.orders import ACKNOWLEDGEMENT, Done, Ready
from gradparity._launch.output import Output
from gradparity._launch.processes import Ends, Process
from gradparity._launch.shipping import Shipment


class Link:
    """A thread sends the order and takes in the replies, so that the caller never has to wait."""

    def __init__(
        self,
        rank: int,
        order: bytes,
        start: Callable[[Ends], Process],
        on_news: Callable[[], None],
        muted: bool,
    ) -> None:
        self.rank = rank
        self.inbox: deque[Shipment] = deque()
        self.is_ready = False
        self.is_done = False
        self.is_cut = False
        self.failure: Failure | None = None
        self.death: str | None = None
        self._on_news = on_news
        with ExitStack() as ranks_ends, ExitStack() as on_error:
            self._channel, theirs = socket.socketpair()
            ranks_ends.enter_context(theirs)
            on_error.enter_context(self._channel).setblocking(True)
            self.stdout, stdout = self._open_output(None if muted else "stdout", ranks_ends)
            self.stderr, stderr = self._open_output(None if muted else "stderr", ranks_ends)
            self.process = start(Ends(theirs, stdout, stderr))
            on_error.pop_all()
        self._reader = threading.Thread(target=self._converse, args=([order],), daemon=True)
        self._reader.start()

    @property
    def has_failed(self) -> bool:
        return self.failure is not None or self.death is not None

    def take(self) -> Shipment:
        shipment = self.inbox.popleft()
        with suppress(OSError):
            self._channel.sendall(ACKNOWLEDGEMENT)
        return shipment

    def refresh(self) -> None:
        """Shows new output, and notices a death once all that the rank had sent has been read."""
        self.stdout.relay()
        self.stderr.relay()
        if self.death is None and (fate := self.process.fate()) is not None:
            self._reader.join(1)
            if not self.is_done and self.failure is None:
                self.death = fate

    def close(self) -> None:
        """For a process that has been killed."""
        with self._channel:
            self.process.close()
            with suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
            self._reader.join()
        self.inbox.clear()
        self.stdout.close()
        self.stderr.close()

    def _open_output(self, stream: str | None, ranks_ends: ExitStack) -> tuple[Output, int]:
        ours, theirs = os.pipe()
        ranks_ends.callback(os.close, theirs)
        return Output(self.rank, stream, ours), theirs

    def _converse(self, order: list[bytes]) -> None:
        """`order` is boxed so that its batches are freed once they are sent."""
        with suppress(OSError):
            self._channel.sendall(order.pop())
            while True:
                self._note(wire.receive(self._channel))
                self._on_news()
        self.is_cut = True
        self._on_news()

    def _note(self, reply: Ready | Shipment | Done | Failure) -> None:
        if isinstance(reply, Ready):
            self.is_ready = True
        elif isinstance(reply, Shipment):
            self.inbox.append(reply)
        elif isinstance(reply, Done):
            preload_next_time(reply.imported)
            self.is_done = True
        else:
            self.failure = reply
