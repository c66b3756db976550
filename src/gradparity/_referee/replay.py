"""One step's forward and backward on the reference, in every variation that judging asks for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from gradparity._judge.case import Mistake
from gradparity._judge.noise import Replays, Shake, Tensors
from gradparity._judge.verdict import eps
from gradparity._referee.match import Match, first_rank
from gradparity._shards.snapshot import Snapshot
from gradparity._train.arithmetic import Arithmetic, restoring, rounding_unit, shake_in_place
from gradparity._train.passes import End, Pass, Start
from gradparity._train.tracing import Trace, tracing, tracing_params
from gradparity._wording import name_dtype

LOSS = "loss"


class StepReplay:
    def __init__(self, match: Match, step: int, snapshots: Sequence[Snapshot]) -> None:
        self._match, self._snapshots = match, snapshots
        self._batches = match.plan.feed.steps[step]
        self._reference = match.reference
        self.is_global = match.plan.reference.batch == "global"
        self.is_compiled = any(snapshot.compiled for snapshot in snapshots)
        self.rank_starts = [self._start(dp_rank) for dp_rank in range(match.plan.layout.dp_size)]
        self._starts = [self._joined_start()] if self.is_global else self.rank_starts

    def run(self, starts: Sequence[Start] = (), arithmetic: Arithmetic | None = None) -> Pass:
        reference = self._reference
        return reference.replayer.run(starts or self._starts, arithmetic or reference.arithmetic)

    def joined(self) -> Pass | None:
        """The pass over the global batch, if the model can take it."""
        if self._batches.joined is None:
            return None
        try:
            return self.run([self._joined_start()])
        except Exception:  # a fixed batch size, or too little memory: it was only a second opinion
            return None

    def outputs(self, done: Pass) -> dict[str, Tensor]:
        """The loss and the gradients."""
        dtype = torch.promote_types(done.ends[0].loss_dtype, torch.float32)
        loss = torch.tensor(self.mean_loss(done.ends), dtype=dtype, device="cpu")
        return {LOSS: loss, **done.grads}

    def mean_loss(self, ends: Sequence[End]) -> float:
        """Over the ranks that have a loss."""
        layout = self._match.plan.layout
        ranks = [rank for rank, s in enumerate(self._snapshots) if s.loss is not None] or [0]
        ends = ends if len(ends) == 1 else [ends[layout.dp_rank(rank)] for rank in ranks]
        return sum(end.loss for end in ends) / len(ends)

    def replays(self) -> Replays:
        return Replays(
            shaken=lambda shake: self.outputs(self.shaken(shake)),
            modelled=lambda: map(self.outputs, self.modelled()),
            unit=max(self.unit, rounding_unit(*{p.dtype for p in self._params()})),
        )

    def shaken(self, shake: Shake, starts: Sequence[Start] = ()) -> Pass:
        values = self._reference.plain.values()
        with restoring(values):
            shake_in_place(values, shake, self.unit)
            return self._as_declared(starts)

    def modelled(self) -> Iterator[Pass]:
        precision = self._match.plan.precision
        if precision.compute is not None or precision.reduce is not None:
            yield self._as_declared()
        # For other shapes cuDNN may pick other kernels, of which only some use TF32.
        if self._reference.device.type == "cuda" and self._computes_otherwise:
            yield self.run(arithmetic=replace(self._reference.arithmetic, tf32=False))

    def traced(self, dp_rank: int, shake: Shake | None = None) -> Trace:
        """One data rank's pass, module by module."""
        plain, starts = self._reference.plain, [self.rank_starts[dp_rank]]
        with tracing(plain.model, plain.names) as trace, tracing_params(plain.params, trace):
            if shake is None:
                self.run(starts)
            else:
                self.shaken(shake, starts)
        return trace

    def own_gradients(self) -> Iterator[Tensors]:
        for start in self.rank_starts if len(self.rank_starts) > 1 else ():
            yield self.run([start]).grads

    def mistakes(self) -> Iterator[Mistake]:
        """The loss and the gradients that each common mistake would give."""
        count = self._match.plan.accumulate
        if self.is_global:
            detail = "the plain model gives the same when it too is run on each batch apart"
            yield Mistake("depends_on_split", detail, self.outputs(self.run(self.rank_starts)))
        if count > 1:
            last = [replace(s, micro_batches=s.micro_batches[-1:]) for s in self.rank_starts]
            grads = {name: grad / count for name, grad in self.run(last).grads.items()}
            yield Mistake("not_accumulated", "it is the gradient of the last micro-batch", grads)
        for training, mode in ((False, "eval"), (True, "train")):
            if any(own["training"] != training for own in self._starts[0].attributes):
                starts = [_in_mode(start, training) for start in self._starts]
                detail = f"the plain model gives the same in {mode} mode"
                try:
                    yield Mistake("training_mode", detail, self.outputs(self.run(starts)))
                except Exception:  # the model cannot run so, and therefore the ranks did not
                    continue

    def lower_precisions(self, same_loss: bool) -> Iterator[tuple[str, Tensors]]:
        """The gradients in each precision that is a common accident.

        Equal losses leave only the reduction in doubt. That spares the passes in half precision,
        which can take minutes on a CPU.
        """
        base = self._reference.arithmetic
        guesses = {}
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            if any(eps(param.dtype) < eps(dtype) for param in self._params()):
                name = name_dtype(dtype)
                guesses[f"a reduction in {name}"] = replace(base, reduce_dtype=dtype)
                if not same_loss:
                    guesses[f"computing in {name}"] = replace(base, param_dtype=dtype)
                if not same_loss and dtype.itemsize == 2:
                    guesses[f"autocast to {name}"] = replace(base, autocast=dtype)
        guesses["a reduction in float8_e4m3fn"] = replace(base, reduce_dtype=torch.float8_e4m3fn)
        guesses["a reduction in float8_e5m2"] = replace(base, reduce_dtype=torch.float8_e5m2)
        if self._reference.device.type == "cuda":
            guesses["computing in TF32"] = replace(base, tf32=True)
        for description, arithmetic in guesses.items():
            try:
                yield description, self.run(arithmetic=arithmetic).grads
            except RuntimeError:  # the model cannot run so, and therefore the ranks did not
                continue

    @property
    def grain(self) -> float:
        """The epsilon of the coarsest dtype that the gradients are known to pass through."""
        precision, own = self._match.plan.precision, self._reference.arithmetic
        return max(eps(precision.compute), eps(precision.reduce), eps(own.reduce_dtype))

    @cached_property
    def own_dtype(self) -> torch.dtype:
        """The coarsest dtype that the reference computes in, apart from scaled float8."""
        seen = self._reference.replayer.activation_dtypes
        return max((d for d in seen if d.itemsize > 1), key=eps, default=torch.float32)

    @cached_property
    def unit(self) -> float:
        """How far to shake. The reference's own low precision counts only in other kernels."""
        own = self.own_dtype if self._computes_otherwise else None
        return rounding_unit(self._match.plan.precision.compute, own)

    @cached_property
    def _computes_otherwise(self) -> bool:
        """Whether the ranks run other kernels than the reference, and not just on other data."""
        layout = self._match.plan.layout
        return (
            self.is_global
            or layout.world_size > layout.dp_size
            or self.is_compiled
            or (self._reference.device.type == "cuda" and torch.backends.cudnn.benchmark)
        )

    def _as_declared(self, starts: Sequence[Start] = ()) -> Pass:
        precision, own = self._match.plan.precision, self._reference.arithmetic
        declared = replace(own, reduce_dtype=precision.reduce or own.reduce_dtype)
        if precision.compute is None:
            return self.run(starts, declared)
        try:
            return self.run(starts, replace(declared, param_dtype=precision.compute))
        except RuntimeError:  # it mixes in fp32 tensors of its own, so the ranks must use autocast
            return self.run(starts, replace(declared, autocast=precision.compute))

    def _params(self) -> list[Tensor]:
        return list(self._reference.plain.params.values())

    def _start(self, dp_rank: int) -> Start:
        match = self._match
        snapshot = first_rank(self._snapshots, match.plan.layout, dp_rank)
        assert snapshot.random is not None
        follows = snapshot.broadcasts_buffers
        return Start(
            micro_batches=self._batches.by_rank[dp_rank].micro,
            random=snapshot.random,
            buffers=match.buffers_of(0 if follows else dp_rank).tensors(),
            attributes=match.attributes[dp_rank],
            grad_scale=self._snapshots[0].grad_scale,
            follows_first=follows and match.plan.options.sync_each_micro_batch,
        )

    def _joined_start(self) -> Start:
        return replace(self.rank_starts[0], micro_batches=[self._batches.joined])


def _in_mode(start: Start, training: bool) -> Start:
    return replace(start, attributes=[own | {"training": training} for own in start.attributes])
