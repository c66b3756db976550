"""Turns the calls of either side of a program into passes that the reference can replay."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from torch import Tensor

from gradparity._checker.plan import Check, State
from gradparity._events import BackwardDone, Call
from gradparity._reference.calls import OwnCall, Repeat
from gradparity._reference.following import RankCall
from gradparity._reference.found import OwnUpdate
from gradparity._reference.passes import Start
from gradparity._reference.quiet import tag_of
from gradparity._reference.wrapped import ModuleAttributes, whole
from gradparity._shards.assemble import FullTensor, Replica


class CannotRepeat(Exception):
    """The ranks make a call that the reference cannot make."""


@dataclass(frozen=True)
class Passes:
    """One update of a program, on both sides."""

    check: Check
    state: State
    events: Sequence[BackwardDone]
    own: OwnUpdate

    @property
    def step(self) -> int:
        return self.events[0].step

    @cached_property
    def own_calls(self) -> list[OwnCall]:
        return [own for own in self.own.calls if own.call.is_model]

    @cached_property
    def rank_calls(self) -> list[list[RankCall]]:
        """By data rank. A call that trains nothing is left out unless the reference made it too."""
        return [
            [
                each
                for each in calls
                if each.call.is_model and (each.call.output_grads or self._counterpart(each))
            ]
            for calls in self.own.rank_calls
        ]

    @property
    def drew_numbers(self) -> bool:
        return any(own.call.drew_numbers for own in self.own_calls)

    @property
    def cuts_rows(self) -> bool:
        """Whether no rank has a whole row of the reference's, as under context parallel."""
        return any(own.link is None and own.call.output_grads for own in self.own_calls)

    def rank_starts(
        self, read_grads: Callable[[RankCall], Mapping[str, Tensor]] | None = None
    ) -> list[Start]:
        """`read_grads` gives other gradients for the outputs than those that came back to them."""
        starts = []
        for dp_rank, calls in enumerate(self.rank_calls):
            repeats = []
            for each in calls:
                own = self._counterpart(each)
                if own is None or each.call.arguments is None:
                    raise CannotRepeat
                grads = read_grads(each) if read_grads else dict(each.output_grads.tensors())
                arguments = each.arguments()
                repeats.append(self._repeat(each.call, tag_of(each.key), own, arguments, grads))
            starts.append(self._start(repeats, dp_rank, self.events[0].grad_scale))
        return starts

    def own_start(
        self, read_grads: Callable[[OwnCall], Mapping[str, Tensor]] | None = None
    ) -> Start:
        repeats = []
        for own in self.own_calls:
            grads = read_grads(own) if read_grads else whole(own.call.output_grads)
            repeat = self._repeat(own.call, own_tag(own), own, own.arguments, grads)
            repeats.append(replace(repeat, is_own=True))
        return self._start(repeats, 0, self.own.grad_scale)

    def rank_values(
        self, starts: Sequence[Start]
    ) -> tuple[dict[str, FullTensor], dict[str, FullTensor]]:
        """The ranks' outputs, and the gradients that they passed back, as the replays name them."""
        by_tag = {tag_of(each.key): each for calls in self.rank_calls for each in calls}
        outputs: dict[str, FullTensor] = {}
        input_grads: dict[str, FullTensor] = {}
        for repeat in repeats_in(starts):
            each = by_tag[repeat.tag]
            outputs |= {repeat.output(place): full for place, full in each.outputs.items()}
            input_grads |= {repeat.input_grad(p): full for p, full in each.input_grads.items()}
        return outputs, input_grads

    def own_values(self, start: Start) -> tuple[dict[str, FullTensor], dict[str, Tensor]]:
        """The ranks' outputs as they were joined for each own call, and what that call computed."""
        by_tag = {own_tag(own): own for own in self.own_calls}
        ranks = tuple(range(len(self.events)))
        followed = {}
        computed = {}
        for repeat in repeats_in([start]):
            own = by_tag[repeat.tag]
            outputs = whole(own.call.outputs)
            for place, tensor in own.followed.items():
                followed[repeat.output(place)] = FullTensor((Replica(tensor, ranks),), ())
                computed[repeat.output(place)] = outputs[place]
        return followed, computed

    def weights_of_earlier_calls(self) -> dict[str, Tensor]:
        """A model whose calls were all made before the last update had the weights of then."""
        plain = self.check.reference.plain
        steps: dict[str, int] = {}
        for own in sorted(self.own_calls, key=lambda own: own.call.step):
            prefixes = tuple(f"{plain.module_names.get(module)}." for module in own.attributes)
            is_whole = "." in prefixes
            for name in plain.params:
                if is_whole or name.startswith(prefixes):
                    steps[name] = own.call.step
        earlier = {step: params.tensors() for step, params in self.state.earlier_params.items()}
        return {
            name: earlier[step][name]
            for name, step in steps.items()
            if step != self.step and name in earlier.get(step, ())
        }

    def _counterpart(self, rank_call: RankCall) -> OwnCall | None:
        """The call of the reference whose module, mode and settings stand for this one's."""
        if rank_call.key in self._linked:
            return self._linked[rank_call.key]
        call = rank_call.call
        alike = [
            own
            for own in self.own_calls
            if (own.call.module, own.call.has_graph) == (call.module, call.has_graph)
        ]
        alike.sort(key=lambda own: bool(own.call.output_grads) != bool(call.output_grads))
        return next(iter(alike), None)

    @cached_property
    def _linked(self) -> dict[tuple[int, int], OwnCall]:
        links = ((own, own.link) for own in reversed(self.own_calls))
        return {part.source.key: own for own, link in links if link for part in link.parts}

    @cached_property
    def _first_attributes(self) -> ModuleAttributes:
        found: ModuleAttributes = {}
        for own in reversed(self.own_calls):
            found |= own.attributes
        return found

    def _repeat(
        self, call: Call, tag: str, own: OwnCall, arguments: Any, grads: Mapping[str, Tensor]
    ) -> Repeat:
        first = self._first_attributes
        return Repeat(
            call=call,
            tag=tag,
            function=own.function,
            arguments=arguments,
            setting=own.setting.only_switched(),
            modes={
                module: saved["training"]
                for module, saved in own.attributes.items()
                if saved["training"] != first[module]["training"]
            },
            buffers=call.buffers,
            output_grads=grads,
            is_earlier=call.step != self.step,
        )

    def _start(self, repeats: Sequence[Repeat], dp_rank: int, scale: float) -> Start:
        plain = self.check.reference.plain
        buffers = dict(self.check.buffers_of(self.state.buffers, dp_rank).tensors())
        # The first that each model saw belong to the start, where a probe can change them.
        seen: set[str] = set()
        ordered = []
        for repeat in sorted(repeats, key=lambda each: (each.call.backward, each.call.number)):
            if not repeat.is_earlier and seen.isdisjoint(repeat.buffers):
                seen.update(repeat.buffers)
                buffers |= repeat.buffers
                repeat = replace(repeat, buffers={})
            ordered.append(repeat)
        batches = [list(group) for _, group in groupby(ordered, lambda each: each.call.backward)]
        present = zip(plain.modules(), plain.attributes(), strict=True)
        return Start(
            micro_batches=batches or [[]],
            random=self.events[0].random,
            buffers=buffers,
            attributes=[self._first_attributes.get(module, now) for module, now in present],
            factor=1 / scale,
        )


def own_tag(own: OwnCall) -> str:
    return f"own.{own.call.number}"


def repeats_in(starts: Sequence[Start]) -> list[Repeat]:
    return [repeat for start in starts for batch in start.micro_batches for repeat in batch]
