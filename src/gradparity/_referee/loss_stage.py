"""The `loss` stage: the mean over the ranks that have a loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from gradparity._findings import Finding
from gradparity._judge.assemble import Copy, Whole
from gradparity._judge.compare import compare
from gradparity._judge.noise import Noise
from gradparity._judge.tolerance import Tolerance
from gradparity._judge.verdict import eps
from gradparity._referee.match import Match
from gradparity._referee.replay import LOSS, StepReplay
from gradparity._shards.snapshot import Snapshot
from gradparity._train.passes import End


class LossStage:
    def __init__(
        self,
        match: Match,
        step: int,
        snapshots: Sequence[Snapshot],
        replay: StepReplay,
        ends: Sequence[End],
    ) -> None:
        self._match, self._step, self._replay, self._ends = match, step, replay, ends
        losses = {rank: s.loss for rank, s in enumerate(snapshots) if s.loss is not None}
        self._losses = {rank: loss.value for rank, loss in losses.items()}
        self._mean = sum(self._losses.values()) / len(losses) if losses else math.nan
        coarsest = max((eps(loss.dtype) for loss in losses.values()), default=0.0)
        declared = eps(match.plan.precision.compute)
        self._grain = max(eps(ends[0].loss_dtype), min(declared, coarsest))

    def judge(
        self, noise: Noise, overflowed: bool, explain_grads: Callable[[], list[Finding]]
    ) -> list[Finding]:
        match, want = self._match, {LOSS: noise.want[LOSS]}
        match.card.losses.append(self._mean)
        match.card.reference_losses.append(want[LOSS].item())
        if not self._losses:
            match.card.note("No rank returned a loss, so it was judged through the gradients.")
        if not self._losses or (overflowed and not math.isfinite(self._mean)):
            return []
        got = {LOSS: Whole((Copy(want[LOSS].new_tensor(self._mean), tuple(self._losses)),), ())}
        results = compare(got, want, Tolerance(noise, self._grain, match.tolerances))
        # One number shows little of its cause, but the gradients that follow from it may.
        behind = [] if results[0].passed else explain_grads()
        factors = [finding.factor for finding in behind if finding.factor is not None]
        clues = match.clues(factors=factors, mistakes=self._replay.mistakes)
        findings = match.conclude("loss", self._step, results, got, want, clues)
        return [self._completed(f, results[0].verdict.allowed, behind) for f in findings]

    def _completed(self, finding: Finding, allowed: float, behind: list[Finding]) -> Finding:
        rounded = [f for f in behind if f.cause == "precision"]
        if finding.cause == "unknown" and 2 * len(rounded) > len(behind):
            finding = replace(finding, cause="precision", detail=rounded[0].detail)
        elif finding.cause == "unknown" and self._replicas_differ(allowed):
            detail = "ranks that have the same data got different losses"
            finding = replace(finding, cause="replicas_differ", detail=detail)
        sides = f"{self._mean:.7g} on the ranks against {self._match.card.reference_losses[-1]:.7g}"
        detail = "; ".join(filter(None, [sides, finding.detail]))
        return replace(finding, detail=detail, ranks=self._wrong_ranks(allowed) or finding.ranks)

    def _wrong_ranks(self, allowed: float) -> tuple[int, ...]:
        if self._replay.is_global:
            return ()
        dp_rank = self._match.plan.layout.dp_rank
        own = {rank: self._ends[dp_rank(rank)].loss for rank in self._losses}
        return tuple(r for r, loss in self._losses.items() if not abs(loss - own[r]) <= allowed)

    def _replicas_differ(self, allowed: float) -> bool:
        layout, losses = self._match.plan.layout, self._losses
        if "cp" in layout.axes:  # there each rank has the loss of its own tokens
            return False
        first = {layout.dp_rank(rank): loss for rank, loss in reversed(losses.items())}
        return any(abs(loss - first[layout.dp_rank(r)]) > allowed for r, loss in losses.items())
