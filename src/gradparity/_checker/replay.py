"""One step's forward and backward on the reference, in every variation that a stage asks for."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gradparity._checker.plan import Check, State
from gradparity._events import BackwardDone
from gradparity._reference.arithmetic import Arithmetic, rounding_unit
from gradparity._reference.passes import End, Pass, Start
from gradparity._tolerance.compare import eps
from gradparity._tolerance.noise import Perturbation, Replays, Tensors

LOSS = "(loss)"
"""The loss's key beside the gradients. A parameter may be called `loss`."""
_REPEATS = 3
_RESCALING = (0.05, 0.45)


@dataclass(frozen=True)
class Reading:
    """One way for the plain model to take a step's batches."""

    description: str
    starts: Sequence[Start]
    is_joined: bool = False
    """Whether its result is meant to be that of one process, and not the mean of the ranks'."""
    is_one_batch: bool = False
    """Whether that process takes all the rows at once."""
    unit: float = 0.0
    """How far off it may be itself, relative to the gradients."""
    sums_otherwise: bool = False
    """Whether the ranks may add up the gradients of several calls in another order or dtype."""


@dataclass(frozen=True, kw_only=True)
class StepReplay:
    check: Check
    step: int
    rank_starts: Sequence[Start]
    """By data rank."""
    reading: Reading
    arithmetic: Arithmetic
    ranks_with_loss: Sequence[int]
    ranks_compile: bool
    ranks_exchange_rows: bool
    """Whether a rank computes on the rows of other data ranks, as an expert does."""
    earlier: Tensors
    """The fingerprints of the gradients of the step before."""
    repeats_itself: bool | None = None
    """As in `State`."""
    keeps_dtype: bool = False
    """Whether all replays must compute in `arithmetic`'s dtype, since masks depend on it."""

    @property
    def micro_batches(self) -> int:
        return len(self.rank_starts[0].micro_batches)

    def run(self, starts: Sequence[Start] = (), arithmetic: Arithmetic | None = None) -> Pass:
        replayer = self.check.reference.replayer
        return replayer.run(starts or self.reading.starts, arithmetic or self.arithmetic)

    def try_run(self) -> Pass | None:
        try:
            return self.run()
        except Exception:  # a fixed batch size, or too little memory for the joined batch
            return None

    def outputs(self, done: Pass) -> dict[str, Tensor]:
        """The loss, the gradients, and what a program's calls gave."""
        dtype = torch.promote_types(done.ends[0].loss_dtype, torch.float32)
        loss = torch.tensor(self.mean_loss(done.ends), dtype=dtype, device="cpu")
        outputs = {LOSS: loss, **done.grads}
        for end in done.ends:
            outputs |= end.outputs
        return outputs

    def mean_loss(self, ends: Sequence[End]) -> float:
        """Over the ranks that have a loss."""
        if len(ends) > 1 and self.ranks_with_loss:
            ends = [ends[self.check.layout.dp_rank(rank)] for rank in self.ranks_with_loss]
        return sum(end.loss for end in ends) / len(ends)

    def replays(self) -> Replays:
        return Replays(
            perturbed=lambda perturbation: self.outputs(self.perturbed(perturbation)),
            modelled=lambda: map(self.outputs, self.modelled()),
            unit=max(self.unit, rounding_unit(*self._param_dtypes())),
        )

    def backward_replays(self) -> Replays:
        """For ranks whose forward is the reference's to the bit, so that only backward has noise.

        Another loss scale changes every rounding in backward, and none in forward.
        """

        def rescaled(perturbation: Perturbation) -> Tensors:
            # Not a power of two, and below 1 so that nothing overflows.
            factor = 1 - random.Random(repr(perturbation)).uniform(*_RESCALING)
            starts = [replace(s, grad_scale=s.grad_scale * factor) for s in self.reading.starts]
            return self.outputs(self.as_declared(starts, perturbation))

        return replace(self.replays(), perturbed=rescaled, unit=rounding_unit(self.reference_dtype))

    def perturbed(self, perturbation: Perturbation, starts: Sequence[Start] = ()) -> Pass:
        moved = replace(self.arithmetic, perturbation=perturbation, unit=self.unit)
        return replace(self, arithmetic=moved).as_declared(starts, perturbation)

    def modelled(self) -> Iterator[Pass]:
        """Passes with a rounding that perturbed weights do not show."""
        precision = self.check.plan.precision
        graph = self.check.reference.replayer.graph
        if precision.compute is not None or precision.reduce is not None:
            yield self.as_declared()
        if self.repeats_itself is False:
            yield from (self.run() for _ in range(_REPEATS))
        if not self.runs_other_kernels:
            return
        # For other shapes cuDNN may pick other kernels, of which only some use TF32.
        if self.check.reference.device.type == "cuda":
            yield self.run(arithmetic=replace(self.arithmetic, tf32=False))
        if graph is not None and graph.has_log_softmax and not graph.is_compiled:
            yield self.run(arithmetic=replace(self.arithmetic, shifts_log_softmax=True))

    def as_declared(
        self, starts: Sequence[Start] = (), perturbation: Perturbation | None = None
    ) -> Pass:
        run = self.check.reference.replayer.run
        starts = starts or self.reading.starts
        first, *others = self.declared_arithmetics()
        try:
            return run(starts, first, perturbation)
        except RuntimeError:  # it mixes in fp32 tensors of its own, so the ranks must use autocast
            if not others:
                raise
        return run(starts, others[0], perturbation)

    def declared_arithmetics(self) -> list[Arithmetic]:
        """The ways in which the ranks may compute in the declared precision."""
        precision = self.check.plan.precision
        usual = self.arithmetic
        declared = replace(usual, reduce_dtype=precision.reduce or usual.reduce_dtype)
        if precision.compute is None or self.keeps_dtype:
            return [declared]
        return [
            replace(declared, param_dtype=precision.compute, units=self._units(precision.compute)),
            replace(declared, autocast=precision.compute),
        ]

    @property
    def coarsest_eps(self) -> float:
        """The epsilon of the coarsest dtype that the gradients are known to pass through."""
        precision = self.check.plan.precision
        return max(eps(precision.compute), eps(precision.reduce), eps(self.arithmetic.reduce_dtype))

    @property
    def computed_eps(self) -> float:
        """Other kernels round their results in the reference's own dtype, but to other values."""
        return eps(self.reference_dtype) if self.runs_other_kernels else 0.0

    @cached_property
    def reference_dtype(self) -> torch.dtype:
        """The coarsest dtype that the reference computes in, apart from scaled float8."""
        graph = self.check.reference.replayer.graph
        seen = graph.dtypes if graph is not None else ()
        return max((d for d in seen if d.itemsize > 1), key=eps, default=torch.float32)

    @cached_property
    def unit(self) -> float:
        """How far to perturb. The reference's own low precision counts only in other kernels."""
        counted = self.reference_dtype if self.runs_other_kernels else None
        return max(rounding_unit(self.check.plan.precision.compute, counted), self.reading.unit)

    @cached_property
    def runs_other_kernels(self) -> bool:
        """Whether the ranks run other kernels than the reference, and not just on other data."""
        layout = self.check.layout
        device = self.check.reference.device
        return (
            self.reading.is_joined
            or self.reading.sums_otherwise
            or layout.world_size > layout.dp_size
            or self.ranks_exchange_rows
            or self.ranks_compile
            or (device.type == "cuda" and torch.backends.cudnn.benchmark)
        )

    def _param_dtypes(self) -> set[torch.dtype]:
        return {param.dtype for param in self.check.reference.plain.params.values()}

    def _units(self, dtype: torch.dtype) -> dict[str, torch.dtype | None]:
        return units_for(self.check, dtype, self.ranks_compile)


def replay_of(check: Check, state: State, events: Sequence[BackwardDone]) -> StepReplay:
    """The replay of each data rank's own batch, from that rank's state."""
    starts = [_start(check, state, events, dp_rank) for dp_rank in range(check.layout.dp_size)]
    compiles = any(event.is_compiled for event in events)
    arithmetic = check.reference.arithmetic
    dtypes = [param.dtype for param in check.reference.plain.params.values()]
    dtype = arithmetic.param_dtype or max(dtypes, key=eps)
    return StepReplay(
        check=check,
        step=events[0].step,
        rank_starts=starts,
        reading=Reading("each rank's batch apart", starts),
        arithmetic=replace(arithmetic, units=units_for(check, dtype, compiles)),
        ranks_with_loss=[rank for rank, event in enumerate(events) if event.loss is not None],
        ranks_compile=compiles,
        ranks_exchange_rows=exchange_rows(check, events),
        earlier=state.fingerprints,
    )


def exchange_rows(check: Check, events: Sequence[BackwardDone]) -> bool:
    """By the mesh's own word, or by an all-to-all of the model's. A program names no axis."""
    calls = (call for event in events for call in event.recorded.issued)
    return check.layout.axes.get("ep", 1) > 1 or any(
        call.moves_rows and len(call.ranks) > 1 for call in calls
    )


def units_for(check: Check, dtype: torch.dtype, compiles: bool) -> dict[str, torch.dtype | None]:
    """The FSDP units that a pass in `dtype` imitates. In fp32 they change too little to matter."""
    if eps(dtype) <= eps(torch.float32):
        return {}
    # Hooks would change what a compiled reference compiles.
    return {} if compiles and check.plan.reference.wrapper else dict(check.units)


def _start(check: Check, state: State, events: Sequence[BackwardDone], dp_rank: int) -> Start:
    layout = check.layout
    event = next(event for rank, event in enumerate(events) if layout.dp_rank(rank) == dp_rank)
    sources = {name: layout.dp_rank(rank) for name, rank in event.broadcast_buffers.items()}
    by_source = {
        s: check.buffers_of(state.buffers, s).tensors() for s in {dp_rank, *sources.values()}
    }
    held = by_source[dp_rank]
    received = {name: by_source[s][name] for name, s in sources.items() if name in by_source[s]}
    return Start(
        micro_batches=check.plan.feed.steps[event.step].by_rank[dp_rank].micro,
        random=event.random,
        buffers={**held, **received},
        attributes=state.attributes[dp_rank],
        generators=event.generators,
        grad_scale=events[0].grad_scale,
        follows=sources if check.plan.options.sync_each_micro_batch else {},
    )
