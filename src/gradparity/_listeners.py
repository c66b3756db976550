"""Lets the pytest plugin hear of each finished check, without either importing the other."""

from collections.abc import Callable
from typing import Any

listeners: list[Callable[[Any], None]] = []


def announce(report: Any) -> None:
    """Hands a finished `Report`, passed or failed, to every listener."""
    for listener in tuple(listeners):
        listener(report)
