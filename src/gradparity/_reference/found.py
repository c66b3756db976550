"""The reference of `check_training`: the models of the program itself, run on one process.

The program and the checker take turns. The program runs until it is about to step an optimizer.
The checker then judges that update on its models, and lets it go on from the ranks' state.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gradparity._events import Ended, ModelKey
from gradparity._nested import children
from gradparity._randomness import RandomState
from gradparity._reference import compat
from gradparity._reference.arithmetic import Arithmetic
from gradparity._reference.calls import CallReplayer, OwnCall
from gradparity._reference.following import RankCall, Width
from gradparity._reference.model import Hook, ReferenceModel
from gradparity._reference.recipe import Optimization
from gradparity._reference.wrapped import WrappedModel, whole
from gradparity._shards.assemble import same_bits
from gradparity._shards.compat import cloned, is_dtensor, is_plain, local_part
from gradparity._shards.names import Names
from gradparity._shards.reader import ParamFacts, Slot
from gradparity._shards.shard import shard_of
from gradparity._sources import DrawId, Handed
from gradparity._tolerance.noise import Tensors

_DEEPEST_HOLDER = 2


class Clipping(NamedTuple):
    """One call of torch's clipping by the program."""

    names: Sequence[str]
    clip: Callable[[list[Tensor]], object]
    scale: float
    """That of a `GradScaler`, if the gradients still had it."""


class FirstValue(NamedTuple):
    error: float
    ranks: tuple[int, ...]
    """The ranks whose value differs. Empty stands for all."""
    is_zero_on_ranks: bool
    draws: frozenset[DrawId]
    """The draws that the reference's value comes from."""


@dataclass(kw_only=True)
class OwnUpdate:
    """What the program has done, from the update before until it is about to step."""

    model: nn.Module
    names: Names
    read_slots: Callable[[], Mapping[str, Slot]]
    optimizer: Any
    optimizers: int
    facts: Mapping[str, ParamFacts]
    known: Collection[ModelKey]
    trained: Collection[ModelKey]
    misfits: Collection[str]
    """The ranks' weights that have another shape here."""
    calls: Sequence[OwnCall]
    rank_calls: Sequence[Sequence[RankCall]]
    judged: Collection[str]
    grads: dict[str, Tensor]
    """Before any clipping, and without a loss scale."""
    may_go_beyond_calls: bool
    """Whether they may hold more than what came back through its calls."""
    grad_scale: float
    overflowed: bool
    clippings: Sequence[Clipping]
    loss: float | None
    drew_in_loop: bool
    """Whether it drew random numbers outside its models that may not be the ranks'."""
    handed: Handed
    width: Width
    first_values: Mapping[str, FirstValue]
    """The first values that were not the ranks'."""
    draws: Collection[DrawId]
    """The draws that it made before its first update."""
    idle: Collection[str]
    """The tensors that nothing trains, and that perhaps nothing reads."""
    written_weights: Tensors
    written_buffers: Tensors
    """The buffers that it has changed after its last call."""


class Stop(NamedTuple):
    """Where the program has come to, and what it changed just after the update before."""

    at: OwnUpdate | Ended
    changed: Tensors


class PausedProgram(Protocol):
    """The program as the checker sees it, while it waits just before an update."""

    def run_update(self, grads: Tensors, skipped: bool) -> None:
        """Lets the optimizer step on these gradients."""

    def run_on(self) -> Stop: ...


@dataclass(kw_only=True)
class FoundReference(ReferenceModel):
    plain: WrappedModel
    replayer: CallReplayer
    program: PausedProgram
    own: OwnUpdate
    """The update that is being judged."""
    next: Stop | None = None
    """Once the program has gone on from it."""
    is_last: bool = False
    is_program: bool = True
    _twins: dict[int, Any] = field(default_factory=dict)
    _has_stepped: bool = False
    _stepped_buffers: Tensors = field(default_factory=dict)
    """Those that the optimizer's step has changed, as its hook may change an average."""

    @classmethod
    def of(cls, program: PausedProgram, own: OwnUpdate, device: torch.device) -> FoundReference:
        plain = WrappedModel(own.model, own.names, device, own.read_slots, own.facts, (), None)
        return cls(
            device=device,
            plain=plain,
            optimization=Optimization([]),
            replayer=CallReplayer(plain),
            arithmetic=Arithmetic(),
            program=program,
            own=own,
        )

    def begin_update(self, own: OwnUpdate, buffers: Collection[str], is_last: bool) -> None:
        """`buffers` are those that the ranks have."""
        self.plain = WrappedModel(
            own.model, own.names, self.device, own.read_slots, own.facts, buffers, self.plain
        )
        self.plain.judged = own.judged
        self.replayer.plain = self.plain
        self.replayer.graph = None
        self.arithmetic = Arithmetic(reduce_dtype=compat.reduce_dtype(own.model))
        self.own = own
        self.next = None
        self.is_last = is_last
        self.written_weights = own.written_weights
        self.can_repeat_update = not _holds_others(own.optimizer)
        self.optimization = Optimization([self._twin()] if self.can_repeat_update else [])
        self._has_stepped = False
        self._stepped_buffers = {}

    def facts(self) -> Mapping[str, ParamFacts]:
        return self.own.facts

    def has_hook(self, hook: Hook) -> bool:
        if hook == "after_backward":
            return bool(self.own.clippings or self.own.written_buffers)
        return bool(self._stepped_buffers or (self.next is not None and self.next.changed))

    def run_hook(self, hook: Hook, step: int, random: RandomState | None) -> None:
        """Clipping is done again. Of the program's other code we have only what it changed."""
        if hook == "after_backward":
            self.plain.load_buffers(self.own.written_buffers)
            for clipping in self.own.clippings:
                self._clip(clipping)
            return
        self.plain.load_buffers(self._stepped_buffers)
        if self.next is not None:
            self.plain.load_params(self.next.changed)
            self.plain.load_buffers(self.next.changed)

    def update(self, random: RandomState) -> None:
        if self.can_repeat_update:
            super().update(random)
        else:
            self._step_the_program(skipped=False)

    def after_update(self, before: Tensors, after: Tensors, skipped: bool) -> None:
        plain = self.plain
        held = {name for name, fact in self.own.facts.items() if fact.in_optimizer}
        if not self._has_stepped:
            plain.load_params(before, held)
            self._step_the_program(skipped)
        plain.load_params(after, held)
        if self.is_last:
            return
        buffers = plain.buffers()
        self.next = self.program.run_on()
        # What the program has done since is judged later, each part from the ranks' state.
        changed = set(self.next.changed)
        if isinstance(self.next.at, OwnUpdate):
            changed.update(self.next.at.written_weights)
        plain.load_params(after, changed)
        plain.load_buffers(buffers)

    def after_step(self) -> None:
        for param in self.plain.params.values():
            param.grad = None

    def _step_the_program(self, skipped: bool) -> None:
        grads = {name: p.grad for name, p in self.plain.params.items() if p.grad is not None}
        for param in self.plain.params.values():
            param.grad = None
        # The copy's state is as large as the optimizer's own, and is made anew for each update.
        for twin in self.optimization.optimizers:
            twin.state.clear()
        self._has_stepped = True
        before = self.plain.buffers()
        self.program.run_update(grads, skipped)
        self._stepped_buffers = {
            name: buffer
            for name, buffer in self.plain.buffers().items()
            if name in before and not same_bits(buffer, before[name])
        }

    def _clip(self, clipping: Clipping) -> None:
        params: list[Tensor] = [self.plain.params[name] for name in clipping.names]
        if clipping.scale == 1:
            clipping.clip(params)
            return
        grads = [param.grad for param in params if param.grad is not None]
        for grad in grads:
            grad.mul_(clipping.scale)
        clipping.clip(params)
        for grad in grads:
            grad.div_(clipping.scale)

    def _twin(self) -> Any:
        """A copy of the optimizer that steps the plain parameters, any number of times."""
        optimizer = self.own.optimizer
        slots = self.own.read_slots()
        names_of = defaultdict(list)  # An FSDP1 flat parameter has several.
        for name, slot in slots.items():
            names_of[id(slot.trained)].append(name)
        blank = compat.blank_copy(optimizer)
        # One object for all updates: the state of a replica that has drifted refers to it.
        twin = self._twins.setdefault(id(optimizer), blank)
        vars(twin).update({key: _separate_copy(value) for key, value in vars(blank).items()})
        twin.param_groups = []
        twin.state = defaultdict(dict)
        for group in optimizer.param_groups:
            names = [name for param in group["params"] for name in names_of[id(param)]]
            settings = {key: value for key, value in group.items() if key != "params"}
            params = [self.plain.params[name] for name in names]
            twin.param_groups.append({**copy.deepcopy(settings), "params": params})
            for name, param in zip(names, params, strict=True):
                for key, value in optimizer.state.get(slots[name].trained, {}).items():
                    twin.state[param][key] = _plain_copy(key, value, slots[name])
        return twin


def _separate_copy(value: Any) -> Any:
    """Copies an attribute that an optimizer's step may change in place."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return value.clone()
    if type(value) is list:
        return list(map(_separate_copy, value))
    return value


def _holds_others(optimizer: Any) -> bool:
    """Whether it keeps other optimizers or a model, as torchtitan's `OptimizersContainer` does.

    A copy of such an optimizer would step those too.
    """
    level = [v for k, v in vars(optimizer).items() if k not in ("state", "param_groups")]
    held = list(level)
    for _ in range(_DEEPEST_HOLDER):
        level = [inner for value in level for inner in (children(value) or {}).values()]
        held += level
    return any(isinstance(value, torch.optim.Optimizer | nn.Module) for value in held)


def _plain_copy(key: str, value: Any, slot: Slot) -> Any:
    """Copies one entry of an optimizer's state, in the shape of the plain parameter."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if not is_plain(value):
        return cloned(local_part(value))
    shard = None
    if key != "step" and not value.is_sparse:
        shard = slot.alongside(value)
    if shard is None and is_dtensor(value):
        shard = shard_of(value)
    return value.clone() if shard is None else whole({key: shard})[key].clone()
