"""Makes the template quicker to fork: most of a fork is copying page tables."""

import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
_NEW_MODULES_WORTH_A_PASS = 50


class Compactor:
    """Moves this process's heap into huge pages, one at a time so that no request waits long."""

    def __init__(self) -> None:
        self._madvise = ctypes.CDLL(None).madvise
        self._madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        self._pages: list[int] = []
        self._modules = 0

    def step(self) -> bool:
        """Whether there was anything left to do. The kernel may decline, which does no harm."""
        if len(sys.modules) > self._modules + _NEW_MODULES_WORTH_A_PASS:
            self._modules, self._pages = len(sys.modules), list(_heap_pages())
        if not self._pages:
            return False
        self._madvise(self._pages.pop(), _HUGE_PAGE, _MADV_COLLAPSE)
        return True


def _heap_pages() -> Iterator[int]:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            yield from range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE)
