"""Kills a program's ranks and starts new ones, which must go on from the same place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from gradparity._errors import WorkerError
from gradparity._launch.local import LocalLauncher
from gradparity._parity.restart import check_restart, weights_digest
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
    before = state_at_start(ranks.state, killed).gathered()
    weights = [name for name, facts in first.facts.items() if facts.requires_grad]
    ranks.digests[step] = weights_digest(before.tensors(), weights)
    if step != task.kill_at:
        return killed
    ranks.run.stop.close()
    task = replace(task, first_step=step, restarted=True, kill_at=None, namings=first.namings)
    ranks.run = start_run(
        launchers["restarted"], run_ranks, task, "After the restart", ranks.run.guard, cleanup
    )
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
