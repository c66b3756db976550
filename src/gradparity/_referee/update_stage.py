"""The `update` stage: the optimizer's step, from the ranks' final gradients."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from gradparity._findings import Finding
from gradparity._judge.assemble import Gathered
from gradparity._judge.bits import same_bits
from gradparity._judge.compare import Result, compare
from gradparity._judge.noise import Replays, Shake, Tensors
from gradparity._judge.update import LastPlaces
from gradparity._judge.verdict import eps
from gradparity._referee.match import Match
from gradparity._shards.snapshot import Snapshot
from gradparity._train.arithmetic import restoring, rounding_unit

ShakeGrads = Callable[[Shake, float], None]
"""Gives the reference this step's final gradients again, shaken by the given unit or more."""


class UpdateStage:
    """The reference must hold the step's final gradients when this is made."""

    def __init__(
        self, match: Match, step: int, snapshots: Sequence[Snapshot], shake_grads: ShakeGrads
    ) -> None:
        self._match, self._step, self._shake_grads = match, step, shake_grads
        self._reference, self._plain = match.reference, match.reference.plain
        assert snapshots[0].random is not None
        self._random = snapshots[0].random
        self._before = match.params.tensors()
        self._got: Gathered = match.gathered(snapshot.tensors for snapshot in snapshots)

    def judge(self, *, skipped: bool, saw_grads: bool) -> list[Finding]:
        match, reference = self._match, self._reference
        declared = match.plan.precision.optimizer
        alike = saw_grads and declared is None and not match.overrides & {"optimizer", "step"}
        # The copy is as large as the model twice over, so it is made only if it can be of use.
        may_replay = not skipped and not (alike and reference.is_well_conditioned())
        self._state = reference.optimizer_state(deep=True) if may_replay else None
        if not skipped:
            reference.update(self._random)
        want = self._plain.values()
        match.health.saw_movement = match.health.saw_movement or self._moved(want)
        results = self._compare(declared, {} if saw_grads else match.update_noise)
        clues = match.clues(before=self._before)
        findings = match.conclude("update", self._step, results, self._got, want, clues)
        if findings and "step" in match.overrides:
            match.card.note(
                "If Setup(step=...) changes the gradients before it steps, as an engine that clips "
                "does, give the reference the same with after_backward."
            )
        if findings:
            return self._with_muon_explained(findings) if declared is None else findings
        reference.optimization.schedule()
        match.follow(self._got)
        return []

    def _moved(self, after: Tensors) -> bool:
        return any(not same_bits(t.cpu(), self._before[n].to(t.dtype)) for n, t in after.items())

    def _compare(self, dtype: torch.dtype | None, carried: dict[str, float]) -> list[Result]:
        match, want, unit = self._match, self._plain.values(), rounding_unit(dtype)
        replays = Replays(lambda shake: self._again(shake, unit)) if self._state else None
        rule = LastPlaces(self._before, want, replays, eps(dtype), match.tolerances, carried)
        return compare(self._got, want, rule, match.drifting)

    def _again(self, shake: Shake, unit: float) -> Tensors:
        assert self._state is not None
        values = self._plain.values()
        with self._reference.aside(), restoring(values):
            self._plain.load_params(self._before)
            self._state.restore()
            self._shake_grads(shake, unit)
            self._reference.update(self._random)
            return {name: value.clone() for name, value in values.items()}

    def _with_muon_explained(self, findings: list[Finding]) -> list[Finding]:
        """Muon is known to orthogonalise in bfloat16, which sharding makes round otherwise."""
        if "Muon" not in type(self._reference.optimization.optimizer).__name__:
            return findings
        within = {result.name for result in self._compare(torch.bfloat16, {}) if result.passed}
        detail = "Muon works in bfloat16 inside: declare Precision(optimizer=torch.bfloat16)"
        return [
            replace(f, cause="precision", factor=None, detail=detail) if f.name in within else f
            for f in findings
        ]
