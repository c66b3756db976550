"""Finds the copies of a model's weights that a program keeps in a list or a dict, like an average.

Their shapes do not tell them from sums of a rank's own gradients, which rightly differ. So a mark
on each storage follows what is made of weights and of nothing else.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor, nn

from gradparity._drivers import compat
from gradparity._drivers.marks import Flow, storage_of
from gradparity._record.stack import script_line
from gradparity._shards.compat import local_part, own_buffers
from gradparity._tolerance.distance import gap

_MARK = "_gradparity_copy"
# A new average lies nearer than this to the one before, and a difference from it lies farther.
_NEAR = 0.5


class Origin(NamedTuple):
    """Where the first copy was made, of which others may have been made since."""

    number: int
    line: str
    step: int


@dataclass(frozen=True, eq=False)
class _Mark:
    origin: Origin | None
    """`None` for a weight itself."""
    written: int


class _Container(NamedTuple):
    id: int
    origin: Origin
    written: int
    tensors: dict[str, Tensor]


class Copy(nn.Module):
    """Has a container's tensors as its buffers, so that they are compared like a model's."""

    def __init__(self, container: _Container) -> None:
        super().__init__()
        self.origin = container.origin
        self.hold(container)

    def hold(self, container: _Container) -> None:
        self.container = container.id
        for place, tensor in container.tensors.items():
            self.register_buffer(place, tensor)

    def is_succeeded_by(self, container: _Container) -> bool:
        held = own_buffers(self)
        if container.origin != self.origin or container.tensors.keys() != held.keys():
            return False
        if container.id == self.container:
            return True
        return gap(_local(container.tensors), _local(held)) < _NEAR

    def retire(self) -> None:
        """The program has dropped it, so no checkpoint need hold it."""
        for place, tensor in own_buffers(self).items():
            self.register_buffer(place, tensor, persistent=False)


@dataclass
class Copies:
    """Only those from before the second update count, so that memory stays flat with the steps."""

    _step: int | None = 0
    """0 until this process's first update, then 1, and `None` once no new copy counts."""
    _numbers: Iterator[int] = field(default_factory=count)
    _marks: WeakSet[_Mark] = field(default_factory=WeakSet)
    """Those of the copies that are alive."""
    _origins: set[Origin] = field(default_factory=set)
    """Those of the copies that were found, which stay copies whatever goes into them."""
    _kept: list[Copy] = field(default_factory=list)

    def follows_values(self) -> bool:
        return self._step is not None or bool(self._kept)

    def follow(self, flow: Flow) -> None:
        for tensor in flow.inputs:
            if isinstance(tensor, nn.Parameter) and (storage := storage_of(tensor)) is not None:
                setattr(storage, _MARK, _Mark(None, 0))
        if not flow.written:
            return
        origin = self._origin_of(flow.inputs)
        for storage in flow.written:
            mark = getattr(storage, _MARK, None)
            if mark is not None and (mark.origin is None or mark.origin in self._origins):
                continue
            mark = None
            if origin is not None:
                mark = _Mark(origin, next(self._numbers))
                self._marks.add(mark)
            setattr(storage, _MARK, mark)

    def _origin_of(self, inputs: Iterable[Tensor]) -> Origin | None:
        marks = [_mark(tensor) for tensor in inputs if not _is_rate(tensor)]
        earlier = {mark.origin for mark in marks if mark and mark.origin}
        if found := earlier & self._origins:
            return min(found)
        if not marks or None in marks:
            return None
        if earlier:
            return min(earlier)
        if self._step is None:
            return None
        return Origin(next(self._numbers), script_line(), self._step)

    def find(
        self, is_whole: Callable[[Collection[Tensor]], bool], taken: Iterable[Tensor], step: int
    ) -> list[Copy]:
        """The new ones at the update `step`. `taken` are the tensors of the program's models."""
        if self._step is None:
            return []
        self._step = 1 if step == 0 else None
        free = set(self._marks).difference(map(_mark, taken))
        if not free:  # The search takes a third of a second, with transformers imported.
            return []
        found = []
        for container in sorted(self._containers(), key=lambda each: (each.origin, each.written)):
            tensors = container.tensors.values()
            marks = set(map(_mark, tensors))
            if marks <= free and container.origin not in self._origins and is_whole(tensors):
                self._origins.update(mark.origin for mark in marks if mark and mark.origin)
                found.append(Copy(container))
        self._kept += found
        return found

    def catch_up(self, retires: bool) -> None:
        """Follows a program that makes new tensors, or a new container, at each update."""
        containers = self._containers() if self._kept else []
        for copy in list(self._kept):
            successors = list(filter(copy.is_succeeded_by, containers))
            same = [container for container in successors if container.id == copy.container]
            if successors:
                copy.hold(max(same or successors, key=lambda container: container.written))
            elif retires:
                copy.retire()
                self._kept.remove(copy)

    def _containers(self) -> list[_Container]:
        everything = gc.get_objects()
        ours = {id(vars(each)["_buffers"]) for each in everything if type(each) is Copy}
        # By type, since isinstance() would wake lazy proxies.
        containers = (each for each in everything if issubclass(type(each), dict | list | tuple))
        found = (_read(id(each), _values(each)) for each in containers if id(each) not in ours)
        return [container for container in found if container is not None]


def _values(container: Any) -> list[Any]:
    """In one step, since another thread may be changing it."""
    if issubclass(type(container), dict):
        return list(dict.values(container))
    # Unlike a loop, this can read a tuple that a generator is still filling.
    return gc.get_referents(container)[::-1]


def _read(id_: int, values: list[Any]) -> _Container | None:
    first = None
    tensors: dict[str, Tensor] = {}
    for place, value in enumerate(values):
        if not issubclass(type(value), Tensor) or value.requires_grad:
            return None
        mark = _mark(value)
        if mark and mark.origin and not isinstance(value, nn.Parameter):
            first = first or _Container(id_, mark.origin, mark.written, tensors)
            tensors[str(place)] = value
    return first


def _mark(tensor: Tensor) -> _Mark | None:
    return getattr(storage_of(tensor), _MARK, None)


def _is_rate(tensor: Tensor) -> bool:
    return compat.is_ordinary(tensor) and not tensor.dim() and _mark(tensor) is None


def _local(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {place: local_part(tensor) for place, tensor in tensors.items()}
