"""Runs a program's calls so that their result cannot depend on how the rows are grouped.

Dropout is off and BatchNorm frozen. Other random numbers, such as a mask of patches, are drawn for
the ranks' calls, and handed to the reference's joined call row by row.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradparity._reference import compat
from gradparity._reference.calls import Repeat
from gradparity._reference.dropout import DropoutOff
from gradparity._reference.following import Link
from gradparity._reference.passes import Start
from gradparity._shards.digests import digest


@dataclass
class Quiet:
    device: torch.device
    modules: Sequence[nn.Module]
    has_unmatched_draws: bool = False
    _drawn: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By the tag of each call, and by the generators' state before each draw."""

    def start(self, start: Start, links: Mapping[str, Link | None]) -> Start:
        """`links` are by tag, for the reference's own calls. The ranks' must have run before."""
        attributes = []
        for module, saved in zip(self.modules, start.attributes, strict=True):
            if isinstance(module, compat.BatchNorm):
                # One without running statistics normalises by the batch in either mode.
                self.has_unmatched_draws |= not module.track_running_stats
                saved = saved | {"training": False}
            attributes.append(saved)
        batches = [[self._repeat(call, links) for call in batch] for batch in start.micro_batches]
        return replace(start, micro_batches=batches, attributes=attributes, remainder={})

    def _repeat(self, repeat: Repeat, links: Mapping[str, Link | None]) -> Repeat:
        repeat = replace(repeat, setting=repeat.setting._replace(autocast=None), buffers={})
        if not repeat.call.drew_numbers:
            return repeat
        return replace(repeat, around=partial(self._around, repeat, links.get(repeat.tag)))

    @contextmanager
    def _around(self, repeat: Repeat, link: Link | None) -> Iterator[None]:
        draws = _Draws(self, self._drawn.setdefault(repeat.tag, {}), repeat.is_own, link)
        # Dropout's mode is the inner one, which sees each function first.
        with (
            torch.compiler.set_stance("force_eager"),
            draws,
            compat.in_backward_too(draws),
            DropoutOff().applied(),
        ):
            yield

    def from_the_ranks(self, values: Tensor, index: int, link: Link | None) -> Tensor:
        """The ranks' draws with this index, joined by row. Else the reference's `values`."""

        def read(source: Any) -> Tensor | None:
            drawn = list(self._drawn.get(tag_of(source.key), {}).values())
            return drawn[index] if index < len(drawn) else None

        joined = None if link is None else link.join(values, read)
        self.has_unmatched_draws |= joined is None
        return values if joined is None else joined


def tag_of(key: tuple[int, int]) -> str:
    return "{}.{}".format(*key)


class _Draws(TorchFunctionMode):
    """A function that moves a generator is a draw. A checkpoint repeats one from its state."""

    def __init__(
        self, quiet: Quiet, drawn: dict[str, Tensor], is_own: bool, link: Link | None
    ) -> None:
        super().__init__()
        self._quiet = quiet
        self._drawn = drawn
        self._is_own = is_own
        self._link = link

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.backward:
            return func(*args, **(kwargs or {}))
        before = self._state()
        result = func(*args, **(kwargs or {}))
        if torch.equal(before, self._state()):
            return result
        if type(result) is not Tensor or result.requires_grad:
            self._quiet.has_unmatched_draws = True
            return result
        key = digest(before)
        if key not in self._drawn:
            self._drawn[key] = result.clone()
            if self._is_own:
                index = len(self._drawn) - 1
                self._drawn[key] = self._quiet.from_the_ranks(result, index, self._link)
        return result.copy_(self._drawn[key])

    def _state(self) -> Tensor:
        state = torch.get_rng_state()
        if self._quiet.device.type == "cuda":
            return torch.cat([state, torch.cuda.get_rng_state(self._quiet.device)])
        return state
