"""The reference's pass over one step, and the `grad` stage."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradparity._findings import Finding
from gradparity._judge.assemble import Gathered
from gradparity._judge.case import Clues
from gradparity._judge.compare import Result, compare
from gradparity._judge.diagnose import diagnose
from gradparity._judge.distance import measure
from gradparity._judge.noise import Noise
from gradparity._judge.tolerance import Tolerance
from gradparity._judge.verdict import eps
from gradparity._randomness import same_masks
from gradparity._referee.loss_stage import LossStage
from gradparity._referee.match import Match
from gradparity._referee.replay import LOSS, StepReplay
from gradparity._shards.snapshot import Snapshot

# Atomic adds on a GPU reorder sums. More than this, in fp32, is another computation.
_REPEAT_BOUND = 1e-4
# Less than this may be TF32 kernels that differ with the batch size.
_JOINED_BOUND = 3e-3


class BackwardStage:
    """Runs the reference's pass when it is made, and leaves its buffers in the model."""

    def __init__(self, match: Match, step: int, snapshots: Sequence[Snapshot]) -> None:
        self._match, self._step, self._snapshots = match, step, snapshots
        plain = match.reference.plain
        self.replay = StepReplay(match, step, snapshots)
        done = self.replay.run()
        self.ends = done.ends
        self.outputs = self.replay.outputs(done)
        # A gradient that was zeroed rather than unset is still there, even if the pass adds none.
        self.having = {*done.grads, *(n for n, p in plain.params.items() if p.grad is not None)}
        self.got: Gathered | None = self._visible_grads()
        self.overflowed = "grad_scale" in match.overrides and _any_not_finite(self.got)
        plain.load_buffers(self.ends[0].buffers)
        plain.load_attributes(self.ends[0].attributes)

    def judge(self) -> list[Finding]:
        self._check_reference()
        want = self._wanted_grads()
        noise = Noise({LOSS: self.outputs[LOSS], **want}, self.replay.replays())
        loss = LossStage(self._match, self._step, self._snapshots, self.replay, self.ends)
        findings = loss.judge(noise, self.overflowed, lambda: self._explain_grads(noise, want))
        findings = findings or self._judge_grads(noise, want)
        if findings:
            self._note_dropout()
        elif self._step == 0:
            self._note_joined_batch()
            self._note_shared_masks()
        return findings

    def _visible_grads(self) -> Gathered | None:
        if any(snapshot.tensors is None for snapshot in self._snapshots):
            return None
        got = self._match.gathered(snapshot.tensors for snapshot in self._snapshots)
        # An engine or an optimizer that steps during backward keeps its gradients to itself.
        hidden = "step" in self._match.overrides and not got.tensors()
        return None if hidden else got

    def _check_reference(self) -> None:
        match, grads = self._match, self.outputs.keys() - {LOSS}
        if self.replay.is_global and self.ends[0].drew_numbers:
            raise ValueError(
                'Reference(batch="global") cannot be used with active dropout or other random '
                "layers, since the joined batch draws other numbers. Set the dropout to 0, or use "
                'batch="per_rank".'
            )
        nonzero = {name for name in grads - match.card.had_gradient if self.outputs[name].any()}
        match.card.had_gradient |= nonzero
        match.health.saw_gradient |= bool(nonzero)
        if not self.overflowed:
            match.health.require_finite(self._step, self.outputs)
        if self._step == 0:
            allowed = max(_REPEAT_BOUND, 2 * eps(self.replay.own_dtype))
            again = self.replay.outputs(self.replay.run())
            # Apart, or a large loss would hide small gradients.
            for names in ({LOSS}, (grads | again.keys()) - {LOSS}):
                sides = [
                    {n: t for n, t in side.items() if n in names} for side in (self.outputs, again)
                ]
                match.health.require_repeatable(sides[0], sides[1], allowed)

    def _wanted_grads(self) -> dict[str, Tensor]:
        on_ranks = self.got.tensors() if self.got is not None else {}
        return {
            name: self.outputs[name] if name in self.outputs else torch.zeros_like(value)
            for name, value in self._match.reference.plain.values().items()
            if name in self.outputs or name in on_ranks
        }

    def _judge_grads(self, noise: Noise, want: dict[str, Tensor]) -> list[Finding]:
        match = self._match
        if self.got is None:
            match.card.note(
                "The gradients could not be seen, so they were judged through the update, which "
                "Adam makes nearly blind to a wrong factor. Setup(read_grads=...) would show them."
            )
            return []
        if self.overflowed:
            match.card.note(
                "The scaled gradients overflowed, and were not compared, at step {}.", [self._step]
            )
            return []
        results = self._compare_grads(self.got, noise, want)
        return match.conclude("grad", self._step, results, self.got, want, self._clues())

    def _explain_grads(self, noise: Noise, want: dict[str, Tensor]) -> list[Finding]:
        if self.got is None or self.overflowed:
            return []
        failed = [r for r in self._compare_grads(self.got, noise, want) if not r.passed]
        return diagnose("grad", self._step, failed, self.got, want, self._clues())

    def _compare_grads(self, got: Gathered, noise: Noise, want: dict[str, Tensor]) -> list[Result]:
        return compare(got, want, Tolerance(noise, self.replay.grain, self._match.tolerances))

    def _clues(self) -> Clues:
        replay, card = self.replay, self._match.card
        same_loss = card.losses[-1] == replay.mean_loss(self.ends)
        return self._match.clues(
            own_gradients=replay.own_gradients,
            lower_precisions=lambda: replay.lower_precisions(same_loss),
            mistakes=replay.mistakes,
        )

    def _note_dropout(self) -> None:
        layout = self._match.plan.layout
        cut = layout.world_size > layout.dp_size or "forward_backward" in self._match.overrides
        if self.ends[0].drew_numbers and (cut or self.replay.is_compiled):
            self._match.card.note(
                "This may come from dropout: on sharded activations, in pipelines and under "
                "Inductor it draws masks that no reference can match. Check again with dropout off."
            )

    def _note_shared_masks(self) -> None:
        first, *others = (start.random for start in self.replay.rank_starts)
        if self.ends[0].drew_numbers and any(same_masks(first, other) for other in others):
            self._match.card.note(
                "Data ranks have the same random state, so they draw the same dropout masks, which "
                "the rows of one batch would not. If that is not meant, seed them by ctx.dp_rank."
            )

    def _note_joined_batch(self) -> None:
        match = self._match
        is_cut = match.plan.layout.dp_size * match.plan.accumulate > 1
        if not is_cut or self.replay.is_global or self.ends[0].drew_numbers or self.overflowed:
            return
        joined = self.replay.joined()
        grads = {} if joined is None else joined.grads
        apart = [
            measure(g, self.outputs[n]) for n, g in grads.items() if n in self.outputs and g.numel()
        ]
        error, size = math.hypot(*(d.error for d in apart)), math.hypot(*(d.size for d in apart))
        if size and error > size * max(_JOINED_BOUND, 8 * eps(self.replay.own_dtype)):
            match.card.note(
                f"The joined batch would give other gradients (by {error / size:.1e}), so the "
                "result depends on how the batch is cut, as with a summed loss, unequal token "
                'counts, BatchNorm or float8 scales. Reference(batch="global") makes that a '
                "failure."
            )


def _any_not_finite(grads: Gathered | None) -> bool:
    pieces = [piece for own in grads.by_rank.values() for piece in own.values()] if grads else []
    return any(piece.data is not None and not piece.data.isfinite().all() for piece in pieces)
