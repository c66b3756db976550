"""Turns gradient synchronisation off for a micro-batch, whichever wrapper does the syncing."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


@contextmanager
def without_sync(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in _outermost(model, "no_sync"):
            stack.enter_context(module.no_sync())
        for module in _outermost(model, "set_requires_gradient_sync"):
            module.set_requires_gradient_sync(False)
            stack.callback(module.set_requires_gradient_sync, True)
        yield


def _outermost(module: nn.Module, method: str) -> Iterator[Any]:
    # Asked of the class, since wrappers forward attributes to what they wrap.
    if hasattr(type(module), method):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, method)
