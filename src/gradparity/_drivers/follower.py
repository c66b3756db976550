"""The program on one process, made to follow the ranks.

A new model gets the ranks' first values. Each call returns the ranks' outputs, so that the
program's own loss code goes on from those. Before each update it gives the checker its turn.

The checker has a thread of its own. So it reads from top to bottom, as it does for a wrapper, and
is free of whatever the program has switched on where it stands, such as autocast or `no_grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from queue import SimpleQueue
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from gradparity._drivers import compat, first_values
from gradparity._drivers.calls import Arguments
from gradparity._drivers.gradients import BeyondCalls, Read
from gradparity._drivers.models import Changes, copied
from gradparity._drivers.sources import FollowedSources
from gradparity._drivers.watcher import Watcher
from gradparity._events import Call, Ended
from gradparity._launch.isolation import keeping_generators
from gradparity._nested import tensors_in
from gradparity._reference.calls import OwnCall, Setting, tensors_by_place
from gradparity._reference.compat import drop_gathered_weights, keeping_versions
from gradparity._reference.following import (
    Lead,
    Link,
    RankCall,
    RankRows,
    Width,
    first_replica,
    is_same_input,
)
from gradparity._reference.found import FirstValue, OwnUpdate, Stop
from gradparity._reference.wrapped import read_attributes, whole, whole_view, write_attributes
from gradparity._shards.assemble import FirstReplicas, same_bits
from gradparity._shards.compat import is_quantized, local_part, plain_data
from gradparity._shards.quantized import write_quantized
from gradparity._shards.reader import Slot
from gradparity._shards.shard import Shard
from gradparity._tolerance.compare import eps, first_bound
from gradparity._tolerance.distance import common_factor, gap
from gradparity._tolerance.noise import Tensors

# Outputs that differ by more than this share came from other masks or other statistics.
_OTHER_OUTPUT = 0.03
_PROPORTIONAL = 0.01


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
        del news  # so that the other thread can free its tensors while this one waits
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


class Leader(Protocol):
    def lead(self) -> Lead | None:
        """`None` if the ranks' program has ended."""

    def refuse(self, reason: str) -> NoReturn: ...


class Follower(Watcher):
    sources: FollowedSources

    def __init__(self, device: torch.device, leader: Leader, turns: Turns, width: Width) -> None:
        super().__init__(device)
        self.sources = FollowedSources(self, leader.lead, width)
        self._width = width
        self._first_values: dict[str, FirstValue] = {}
        self._constants: set[str] = set()
        self._leader = leader
        self._turns = turns
        self._lead: Lead | None = None
        self._rows = RankRows([])
        self._own: dict[int, OwnCall] = {}
        self._followed: set[str] = set()
        """The tensors that have had the ranks' values at an update."""
        self._loaded: set[str] = set()
        self._misfits: set[str] = set()
        self._after_calls = Changes()
        self._beyond = BeyondCalls()

    # In the checker's thread.

    def run_update(self, grads: Tensors, skipped: bool) -> None:
        self._turns.to_program((grads, skipped))

    def run_on(self) -> Stop:
        stop: Stop = self._turns.to_program(None)
        return stop

    # In the program's thread.

    def install(self, replaced: Mapping[Any, Any]) -> None:
        super().install(replaced)
        compat.make_ddp_inert()

    def refuse(self, reason: str) -> NoReturn:
        self._leader.refuse(reason)

    def take_in_models(self, begins: bool) -> None:
        self._lead = self._leader.lead()
        if self._lead is None:
            return
        self.models.namings.update(self._lead.namings)
        if self.models.apply_namings() and not self.step:
            self._compare_constants(self._lead.constants)
        if begins:
            self._rows = RankRows.of(self._lead.calls, self.step)
            self._loaded = set(self._followed)
        self._load_first_values(self._lead.values)

    def enter_call(self, call: Call, module: nn.Module, arguments: Arguments, function: Any) -> Any:
        as_read = replace(call, inputs=dict(call.inputs))
        link = self._link(call)
        theirs = _other_inputs(call, link) if link is not None else {}
        is_handed = not all(is_same_input(call.inputs[place], theirs[place]) for place in theirs)
        call.inputs.update(theirs)
        handed = {}
        for place, values in theirs.items():
            handed[place] = arguments.tensors[place].clone()
            plain_data(handed[place]).copy_(values)
        self._own[call.number] = OwnCall(
            call=call,
            as_read=as_read,
            function=partial(self._repeat, function, module),
            arguments=arguments.structure,
            setting=Setting.read(self.device),
            attributes=read_attributes(module.modules()),
            link=link,
            is_handed=is_handed,
        )
        return handed

    def follow_output(self, call: Call, place: str, values: Tensor) -> Tensor | None:
        own = self._own[call.number]
        if own.link is None:
            return None
        joined = own.link.join(values, lambda source: first_replica(source.outputs, place))
        if joined is not None:
            own.followed[place] = joined
        return joined

    def follow_input_grad(self, call: Call, place: str, grad: Tensor) -> Tensor | None:
        """Gives the ranks' gradient for an input, if the call ran with other masks than theirs.

        Through its own masks, it would pass other gradients to the calls before it.
        """
        own = self._own.get(call.number)
        if own is None or own.link is None or self._lead is None:
            return None
        outputs = {
            name: values for name, values in whole(call.outputs).items() if name in own.followed
        }
        if not call.drew_numbers and gap(own.followed, outputs) < _OTHER_OUTPUT:
            return None
        present = {source.key: source for source in chain(*self._lead.calls)}
        link = own.link

        def joined(tensor: Tensor, read: Callable[[RankCall], Tensor | None]) -> Tensor | None:
            return link.join(
                tensor, lambda source: read(present[source.key]) if source.key in present else None
            )

        asked = whole(call.output_grads)
        theirs = {}
        for name, tensor in asked.items():
            found = joined(tensor, lambda peer: first_replica(peer.output_grads, name))  # noqa: B023
            if found is None:
                own.passes_own_masks = True
                return None
            theirs[name] = found
        factor, residual = common_factor(asked, theirs)
        passed = joined(grad, lambda peer: first_replica(peer.input_grads, place))
        if passed is None:
            own.passes_own_masks = True
            return None
        # Where the program asks this call for something else, that must show further back too.
        return passed.mul_(factor) if residual < _PROPORTIONAL else None

    def after_call(self, call: Call, inputs: Any, output: Any) -> None:
        self._after_calls.take(self.models.buffers())
        if call.is_model and call.has_graph:
            outputs = tensors_by_place(output)
            self._beyond.add_call(tensors_in(inputs), (outputs[place] for place in call.outputs))

    def before_backward(self, roots: list[Tensor]) -> None:
        self._beyond.before_backward(roots, self._grads())

    def after_backward(self) -> None:
        self._after_calls.take(self.models.buffers())
        self._beyond.after_backward(self._grads())

    def before_update(self, optimizer: Any, grads: Read, calls: list[Call]) -> None:
        slots = self.models.slots()
        buffers = self.models.buffers()
        written = self._after_calls.find(buffers) if self.window.calls else []
        handed = self.sources.end_update(self._rows.are_all_taken())
        is_misplaced = not all(map(self._rows.fit_draws_of, handed.joined_draws))
        self._beyond.note_edits(grads.raw.values())
        own = OwnUpdate(
            model=self.models.collection,
            names=self.models.names,
            read_slots=self.models.slots,
            optimizer=optimizer,
            optimizers=len(self.optimizers()),
            facts=self.models.facts(optimizer),
            known=self.models.keys(),
            trained=self.models.trained_by(optimizer),
            misfits=self._misfits,
            calls=[self._own[call.number] for call in calls if call.number in self._own],
            rank_calls=self._lead.calls if self._lead else (),
            judged=list(grads.raw),
            grads={n: t.clone() if slots[n].flat else t for n, t in whole(grads.raw).items()},
            may_go_beyond_calls=self._beyond.is_possible,
            grad_scale=self.gradients.loss_scale(),
            overflowed=grads.overflowed,
            clippings=grads.clippings,
            loss=self.loss(),
            drew_in_loop=self.window.drew_in_loop or handed.has_spare_draws or is_misplaced,
            handed=handed,
            width=self._width,
            first_values={} if self.step else self._first_values,
            draws=self.sources.made,
            idle=self.models.idle_names(self.optimizers()),
            written_weights=whole(self.weights.take(self.models.weights())),
            written_buffers=whole({name: copied(buffers[name]) for name in written}),
        )
        stop = Stop(own, self._changed_between_updates())
        self._followed.update(self._loaded)
        judged = own.judged
        del own, grads
        final, skipped = self._checkers_turn(stop, overwritten=judged)
        self._load_gradients(optimizer, {name: slots[name] for name in judged}, final, skipped)

    def after_update(self, optimizer: Any) -> None:
        self._checkers_turn(None)
        self.take_changes()
        # A graph outlives at most one update of each other optimizer.
        oldest = self.step + 2 - len(self.optimizers())
        self._own = {number: own for number, own in self._own.items() if own.call.step >= oldest}
        self._lead = None
        self._beyond = BeyondCalls()

    def end(self, ended: Ended) -> None:
        self.note_changes()
        self._checkers_turn(Stop(ended, self._changed_between_updates()))

    @compat.never_a_frame
    def _repeat(self, function: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """In the checker's thread, which has none of the program's function modes."""
        with self.on_the_cpu if self.on_the_cpu.was_needed else nullcontext():
            return function(module, *args, **kwargs)

    def _grads(self) -> list[Shard]:
        return [slot.grad() for slot in self.models.slots().values()]

    def _changed_between_updates(self) -> Tensors:
        changed = self.window.changed.items()
        return whole({n: shard for n, shard in changed if n in self._followed})

    def _link(self, call: Call) -> Link | None:
        """Finds where the rows of this call are on the ranks, or deals it the next ones."""
        earlier = [self._own[n] for n in self.window.calls if n in self._own]
        if not call.is_model:
            # A criterion's labels tell too little of their rows, so those go as the model's went.
            return self._rows.deal(call) if any(own.is_handed for own in earlier) else None
        if (link := self._rows.find(call)) is not None:
            return link
        alike = [own for own in earlier if own.call.module == call.module and own.call.has_graph]
        is_dry_run = len(alike) < self._rows.dry_runs(call)
        return self._rows.deal(call) if call.has_graph and not is_dry_run else None

    def _load_first_values(self, values: Tensors) -> None:
        slots = self.models.slots()
        state = self.models.weights() | self.models.buffers()
        loaded = []
        for name in [name for name in state if name in values and name not in self._loaded]:
            self._loaded.add(name)
            value = values[name]
            target = whole_view(state[name])
            if target is None or value.shape != state[name].shape:
                if name in slots:
                    self._misfits.add(name)
            elif name in slots and is_quantized(slots[name].trained):
                shards = values.shards(name) if isinstance(values, FirstReplicas) else []
                write_quantized(local_part(slots[name].trained.detach()), value, shards)
            else:
                if not self.step and not first_values.is_followed(target):
                    self._first_values.pop(name, None)
                    self._compare_first_value(name, target, value, ())
                target.data.copy_(value)
                loaded.append(target)
        for target in loaded:  # Only now, since FSDP1 keeps many in one storage.
            first_values.mark_as_followed(target)

    def _compare_constants(self, by_rank: Sequence[Mapping[str, Tensor]]) -> None:
        for name, ours in self.models.constants().items():
            if name in self._constants:
                continue
            for rank, constants in enumerate(by_rank):
                if name in constants and constants[name].shape == ours.shape:
                    self._compare_first_value(name, ours, constants[name], (rank,))
            self._constants.add(name)

    def _compare_first_value(
        self, name: str, ours: Tensor, theirs: Tensor, ranks: tuple[int, ...]
    ) -> None:
        if not ours.numel() or same_bits(ours, theirs):
            return
        # One side may have computed it on another device, or have cast it.
        rounding = max(first_bound(ours.dtype), eps(ours.dtype), eps(theirs.dtype))
        error = gap({name: theirs.to(ours.device)}, {name: ours})
        if not error <= rounding:
            known = self._first_values.get(name)
            ranks = (*known.ranks, *ranks) if known else ranks
            draws = first_values.draws_of(ours)
            self._first_values[name] = FirstValue(error, ranks, not theirs.any(), draws)

    def _checkers_turn(self, news: Stop | None, overwritten: Collection[str] = ()) -> Any:
        """Waits for the checker. It leaves no trace in the program but the ranks' values."""
        collection = self.models.collection
        slots = self.models.slots()
        tensors = [*(slot.trained for slot in slots.values()), *collection.buffers()]
        attributes = read_attributes(collection.modules())
        # The record of the update holds these, and lets go of them as soon as it can.
        box = [news]
        del news
        with (
            keeping_generators(self.device),
            keeping_versions([*tensors, *map(local_part, tensors)]),
            self.module_calls.taken_out(),
            _gradients_aside(slots, overwritten),
        ):
            self.is_checkers_turn = True
            reply = self._turns.to_checker(box.pop())
            self.is_checkers_turn = False
        write_attributes(attributes)
        drop_gathered_weights(collection)
        return reply

    def _load_gradients(
        self, optimizer: Any, slots: Mapping[str, Slot], grads: Tensors, skipped: bool
    ) -> None:
        scales = self.gradients.scales(slots)
        for name, slot in slots.items():
            param = slot.trained
            if name in grads and slot.flat is None:
                param.grad = _as_gradient_of(param, grads[name], scales[name])
            elif name in grads and (view := whole_view(slot.grad())) is not None:
                view.copy_(grads[name] * scales[name])
        if self.gradients.scaler is None:
            return
        # The scaler decides by its flags if it has unscaled already, and else by the gradients.
        for flag in compat.overflow_flags(self.gradients.scaler, optimizer) or ():
            flag.fill_(skipped)
        if not skipped:
            return
        for slot in slots.values():
            if (grad := slot.grad().data) is not None:
                grad.fill_(torch.inf)


def _other_inputs(call: Call, link: Link) -> dict[str, Tensor]:
    """The ranks' inputs, joined, where they are not those of this call."""
    found = {}
    for place, tensor in call.batch().items():
        theirs = link.join(tensor, lambda source: source.call.inputs.get(place))  # noqa: B023
        if theirs is not None and not torch.equal(theirs, tensor):
            found[place] = theirs
    return found


def _as_gradient_of(param: Any, grad: Tensor, scale: float) -> Tensor:
    grad = grad * scale if scale != 1 else grad
    if local_part(param) is param:
        return grad
    placed = torch.empty_like(param.detach())
    plain_data(placed).copy_(grad)
    return placed


@contextmanager
def _gradients_aside(slots: Mapping[str, Slot], overwritten: Collection[str]) -> Iterator[None]:
    """Takes the gradients away for the block, and then puts back those not `overwritten`.

    FSDP1 keeps its gradients in one flat tensor, so those are zeroed where they are.
    """
    saved = {}
    for name, slot in slots.items():
        if slot.flat is None:
            grad = slot.trained.grad
            slot.trained.grad = None
        elif (view := slot.grad().data) is not None:
            grad = view.clone()
            view.zero_()
        else:
            grad = None
        saved[name] = None if name in overwritten else grad
    grad = None  # or the last one would stay in memory, though it is overwritten
    yield
    for name, slot in slots.items():
        if slot.flat is None:
            slot.trained.grad = saved[name]
        elif (view := slot.grad().data) is not None and (kept := saved[name]) is not None:
            view.copy_(kept)
