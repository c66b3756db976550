"""Lets the program and the checker take turns in the reference's process.

The checker has a thread of its own. So it reads from top to bottom, as it does for a wrapper, and
is free of whatever the program has switched on where it stands, such as autocast or `no_grad`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch


@dataclass
class Turns:
    device: torch.device
    announce: Callable[[bool], None]
    """Is told whether it is the program's turn, which alone counts towards the time-out."""
    _for_checker: SimpleQueue[Any] = field(default_factory=SimpleQueue)
    _for_program: SimpleQueue[Any] = field(default_factory=SimpleQueue)

    def await_program(self) -> Any:
        return self._for_checker.get()

    def to_program(self, news: Any) -> Any:
        self._hand_over(is_programs_turn=True)
        self._for_program.put(news)
        del news
        return self._for_checker.get()

    def to_checker(self, news: Any) -> Any:
        self._hand_over(is_programs_turn=False)
        self._for_checker.put(news)
        del news
        return self._for_program.get()

    def _hand_over(self, is_programs_turn: bool) -> None:
        if self.device.type == "cuda":  # The two may use different streams.
            torch.cuda.synchronize(self.device)
        self.announce(is_programs_turn)
