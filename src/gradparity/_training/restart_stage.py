"""The `restart` stage: ranks that start again must go on from where they were killed."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from gradparity._diagnosis.diagnose import diagnose
from gradparity._diagnosis.failure import Evidence
from gradparity._errors import WorkerError
from gradparity._findings import Finding
from gradparity._launch.local import LocalLauncher
from gradparity._mesh import Layout
from gradparity._parity.scorecard import Mismatch, Scorecard
from gradparity._shards.assemble import Gathered, digest
from gradparity._tolerance.compare import compare
from gradparity._tolerance.noise import Tensors
from gradparity._tolerance.values import exactly
from gradparity._training.data import read_rows, rows_of
from gradparity._training.events import (
    BeforeUpdate,
    Ended,
    Task,
)
from gradparity._training.ranks import run_ranks
from gradparity._training.runs import start_run
from gradparity._training.state import (
    ProgramCheck,
    ProgramPlan,
    Ranks,
    RankState,
    mismatch,
    state_at_start,
)

_LOST = {"data": "the position in the data", "optimizer_state": "the optimizer's state"}


def weights_digest(weights: Tensors, names: Collection[str]) -> str:
    return digest(*(weights[name] for name in names if name in weights))


def check_restart(
    card: Scorecard,
    step: int,
    before: Tensors,
    after: Gathered,
    layout: Layout,
    weights: Collection[str],
    earlier: Mapping[int, str],
    trained: Collection[str],
) -> None:
    """`earlier` has the `weights_digest` of `trained` from before each update so far."""
    expected = {name: tensor for name, tensor in before.items() if name in after}
    results = compare(after, expected, partial(exactly, expected))
    card.score("restart", step, results)
    if not (failed := [result for result in results if not result.passed]):
        return
    present = weights_digest(after.tensors(), trained)
    same = [update for update, known in earlier.items() if known == present and update < step]
    findings = diagnose("restart", step, failed, after, expected, Evidence(layout))
    raise Mismatch([_explained(f, f.name in weights, same[-1] if same else None) for f in findings])


def _explained(finding: Finding, is_weight: bool, same_as: int | None) -> Finding:
    if finding.cause in ("replicas_differ", "precision", "permuted", "non_finite"):
        return replace(finding, detail=f"after the restart, {finding.detail}")
    if not is_weight:
        detail = "this buffer was not restored"
    elif same_as is None:
        detail = "this weight was not restored" + (f" ({finding.detail})" if finding.detail else "")
    elif same_as == 0:
        detail = "the weights are the initial ones, so none was restored"
    else:
        detail = (
            f"the weights are those from before update {same_as}, not {finding.step}. If that is "
            f"the last checkpoint, pass Restart(after={same_as})"
        )
    return replace(finding, cause="not_restored", factor=None, detail=detail)


def after_restart(findings: Sequence[Finding]) -> list[Finding]:
    """Says what a failure in a later stage means, given that all was well before the restart."""

    def explained(finding: Finding) -> Finding:
        lost = _LOST.get(finding.stage) or _LOST.get(finding.cause)
        if lost is None and finding.stage == "update" and "lr is" in finding.detail:
            lost = "the schedule"
        if lost is None or finding.detail.startswith("an update has"):
            return finding
        return replace(finding, detail=f"{lost} was lost in the restart: {finding.detail}")

    return list(map(explained, findings))


def restart_if_due(
    check: ProgramCheck,
    plan: ProgramPlan,
    ranks: Ranks,
    killed: list[BeforeUpdate],
    launchers: Mapping[str, LocalLauncher],
    task: Task,
    cleanup: ExitStack,
) -> list[BeforeUpdate]:
    """Returns the events that this update is to be judged by."""
    step, first = killed[0].step, killed[0]
    before = state_at_start(ranks.state, killed).gathered().tensors()
    weights = [name for name, facts in first.facts.items() if facts.requires_grad]
    ranks.digests[step] = weights_digest(before, weights)
    if step != task.kill_at:
        return killed
    ranks.run.stop.close()
    task = replace(task, first_step=step, restarted=True, kill_at=None, namings=first.namings)
    ranks.run = start_run(launchers["restarted"], run_ranks, task, "After the restart", cleanup)
    layout = launchers["restarted"].job.layout
    ranks.recordings.start_over()
    events = ranks.receive(step)
    if isinstance(events[0], Ended):
        raise WorkerError(f"After the restart: the program ended without making update {step}.")
    ranks.state = RankState([{}] * layout.world_size)
    after = state_at_start(ranks.state, events).gathered()
    check_restart(check.card, step, before, after, layout, first.facts, ranks.digests, weights)
    if check.hands_over:
        _require_new_rows(check, killed, events)
    if first.has_dropout and events[0].random != first.random:
        check.card.caveat(
            "repeated_randomness",
            "The random state was not restored after the restart, so dropout's masks start over. "
            "Save and load the generators' state with the checkpoint.",
        )
    return events


def _require_new_rows(
    check: ProgramCheck, killed: Sequence[BeforeUpdate], events: Sequence[BeforeUpdate]
) -> None:
    """The reference has rows of its own, so only the ranks' past can show a lost position."""
    calls = [event.backward.calls for event in events]
    if list(map(rows_of, calls)) == [rows_of(event.backward.calls) for event in killed]:
        return
    rows = read_rows(calls, calls[0])
    if rows is not None and (earlier := check.history.first_to_have(rows)) is not None:
        detail = f"the ranks read rows of update {earlier} again"
        raise mismatch("data", events[0].step, "rows", range(len(events)), "other_data", detail)
    check.card.caveat(
        "repeated_randomness",
        "After the restart the ranks drew other rows than they would have, so the state of what "
        "draws them was not restored.",
    )
