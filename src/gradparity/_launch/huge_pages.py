"""Makes the fork server quicker to fork: most of a fork, and of an exit, goes on page tables.

Without this, each further check in `benchmarks/speed.py` takes about a quarter longer.
"""

import ctypes
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
_NEW_MODULES_WORTH_A_PASS = 50


@dataclass
class HugePages:
    """Moves this process's heap into huge pages, one at a time so that no request waits long."""

    _pages: list[int] = field(default_factory=list)
    _modules: int = 0

    def step(self) -> bool:
        """Whether there was anything left to do. The kernel may decline, which does no harm."""
        if len(sys.modules) > self._modules + _NEW_MODULES_WORTH_A_PASS:
            self._modules = len(sys.modules)
            self._pages = list(_heap_pages())
        if not self._pages:
            return False
        page = ctypes.c_void_p(self._pages.pop())
        ctypes.CDLL(None).madvise(page, ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
        return True


def _heap_pages() -> Iterator[int]:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            yield from range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE)
