"""Takes the reference through one step, in the order of the ranks' four snapshots."""

from collections.abc import Callable, Sequence

from gradparity._findings import Finding
from gradparity._judge.assemble import Gathered
from gradparity._judge.noise import Shake
from gradparity._referee.backward_stage import BackwardStage
from gradparity._referee.buffer_stage import BufferStage
from gradparity._referee.hook_stage import AfterBackward, AfterStep
from gradparity._referee.match import Match
from gradparity._referee.update_stage import UpdateStage
from gradparity._shards.plain import with_changes
from gradparity._shards.snapshot import Snapshot
from gradparity._train.arithmetic import shake_in_place

Stage = Callable[[Sequence[Snapshot]], list[Finding]]


class Step:
    def __init__(self, match: Match, number: int) -> None:
        self._match, self._number, self._reference = match, number, match.reference
        self._start = match.params
        self._final_grads: Gathered | None = None

    def stages(self) -> list[Stage]:
        return [self._backward, self._after_backward, self._update, self._after_step]

    def _backward(self, snapshots: Sequence[Snapshot]) -> list[Finding]:
        self.backward = BackwardStage(self._match, self._number, snapshots)
        return self.backward.judge()

    def _after_backward(self, snapshots: Sequence[Snapshot]) -> list[Finding]:
        backward, reference = self.backward, self._reference
        self._hook = AfterBackward(self._match, self._number, snapshots)
        own, backward.outputs = backward.outputs, {}  # the largest thing that the step still holds
        if backward.got is None or backward.overflowed:
            reference.load_grads(own, backward.having)
            self._hook.run_hook()
            return []
        del own
        findings: list[Finding] = []
        self._having, self._final_grads = backward.having, backward.got
        if not self._hook.is_idle:
            findings, self._final_grads, self._having = self._hook.judge(backward.got, self._having)
        backward.got = None
        if not findings:
            reference.load_grads(self._final_grads.tensors(), self._having)
        return findings

    def _update(self, snapshots: Sequence[Snapshot]) -> list[Finding]:
        match = self._match
        skipped = self.backward.overflowed or all(snapshot.skipped for snapshot in snapshots)
        match.card.note("The update was skipped at step {}.", [self._number] if skipped else [])
        match.health.saw_update |= not skipped
        stage = UpdateStage(match, self._number, snapshots, self._shake_grads)
        return stage.judge(skipped=skipped, saw_grads=self._final_grads is not None)

    def _shake_grads(self, shake: Shake, unit: float) -> None:
        reference = self._reference
        if self._final_grads is not None:
            reference.load_grads(self._final_grads.tensors(), self._having)
        else:
            reference.load_grads(self.backward.replay.shaken(shake).grads, self.backward.having)
            self._hook.run_hook()
        shake_in_place(reference.plain.grads(), shake, unit)

    def _after_step(self, snapshots: Sequence[Snapshot]) -> list[Finding]:
        match, backward, plain = self._match, self.backward, self._reference.plain
        hook = AfterStep(match, self._number, snapshots)
        if not hook.is_idle and (findings := hook.judge()):
            return findings
        self._reference.optimization.clear_grads(
            plain.params.values(), match.plan.options.set_to_none
        )
        self._carry_attributes()
        stage = BufferStage(match, backward.replay, backward.ends, self._start)
        return stage.judge(self._number, snapshots)

    def _carry_attributes(self) -> None:
        """Each data rank keeps what its own pass left, and gets what the hooks have set since."""
        match, ends = self._match, self.backward.ends
        now = self._reference.plain.attributes()
        own = [ends[dp_rank % len(ends)].attributes for dp_rank in range(match.plan.layout.dp_size)]
        match.attributes = [with_changes(mine, ends[0].attributes, now) for mine in own]
