"""A run of `check_training`, in the reference's process: the program, and the checker beside it."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradparity._checker.backward_stage import PassMismatch
from gradparity._checker.data_stage import check_rows_after_restart
from gradparity._checker.inbox import Inbox, Recordings
from gradparity._checker.origin import find_origin
from gradparity._checker.plan import Check, Plan, State
from gradparity._checker.restart_stage import (
    after_restart,
    check_restart,
    check_scaler,
    remark_on_random_state,
    weights_digest,
)
from gradparity._checker.result_stage import check_result
from gradparity._checker.scorecard import Mismatch, Scorecard, mismatch
from gradparity._checker.setup_stage import (
    check_new_tensors,
    require_process_group,
    unless_read,
    with_set_up,
)
from gradparity._checker.step import check_step, update_check
from gradparity._drivers.follower import Follower, Turns
from gradparity._drivers.program import Task, run_watched
from gradparity._errors import CannotCheck, HealthCheckError, WorkerError
from gradparity._events import BackwardDone, Ended, SetupDone
from gradparity._findings import Finding
from gradparity._launch.isolation import on_device
from gradparity._mesh import Context, Layout
from gradparity._options import Restart
from gradparity._reference.dropout import DropoutOff
from gradparity._reference.following import OtherWidth, Width
from gradparity._reference.found import FoundReference, OwnUpdate, Stop
from gradparity._runs.outcome import Outcome, conclude_pass, write_outcome
from gradparity._runs.relay import NOT_WHOLE, Relay
from gradparity._shards.assemble import Gathered
from gradparity._shards.names import matching
from gradparity._wording import counted, some

REFERENCE = "In the reference (world size 1)"


@dataclass(frozen=True)
class ProgramWork:
    plan: Plan
    task: Task
    restart: Restart | None
    may_end_sooner: bool


def run_reference(ctx: Context, arguments: Mapping[str, Any], work: ProgramWork, emit: Any) -> None:
    relay = Relay(emit, ctx.device, work.restart.after if work.restart else None)
    turns = Turns(ctx.device, relay.announce)
    follower = Follower(ctx.device, relay, turns, work.task.width)
    checker = threading.Thread(
        target=_judge, args=(work, relay, turns, follower, torch.get_num_threads()), daemon=True
    )
    checker.start()
    train = arguments[work.task.function]
    try:
        ended = run_watched(train, ctx, work.task, follower, DropoutOff())
    except Exception:
        # Its code may have the size of a batch as a constant too.
        if follower.sources.handed.widened:
            relay.end(Width.OWN)
        raise
    if follower.sources.handed.widened and not ended.step:
        relay.end(Width.OWN)
    follower.end(ended)


def _judge(work: ProgramWork, relay: Relay, turns: Turns, follower: Follower, threads: int) -> None:
    try:
        stop = turns.await_program()
        torch.set_num_threads(threads)
        with on_device(relay.device):
            _require_an_update(relay, stop)
            run = _Judging.start(work, relay, follower, stop.at)
            del stop
            relay.end(run.judge())
    except OtherWidth as other:
        relay.end(other.width)
    except (HealthCheckError, WorkerError) as error:
        relay.end(error=error)
    except BaseException as error:
        relay.end(error=error, trace=f"In the reference's process:\n{traceback.format_exc()}")


def _require_an_update(relay: Relay, stop: Stop) -> None:
    on_the_ranks = isinstance(relay.upcoming(SetupDone)[0], Ended)
    if on_the_ranks or isinstance(stop.at, Ended):
        raise CannotCheck(
            f"{'on the ranks' if on_the_ranks else 'on one process'}, it ended without an update. "
            "An update is a step of a torch.optim.Optimizer, in the process that train runs in."
        )


@dataclass(kw_only=True)
class _Judging:
    work: ProgramWork
    relay: Relay
    reference: FoundReference
    check: Check
    state: State
    inbox: Inbox
    wrappers: set[str] = field(default_factory=set)
    digests: dict[int, str] = field(default_factory=dict)
    unmatched: dict[tuple[str, str], ValueError | None] = field(default_factory=dict)
    """By option and pattern: the error to raise at the end, or `None` once it has matched."""

    @classmethod
    def start(cls, work: ProgramWork, relay: Relay, follower: Follower, own: OwnUpdate) -> _Judging:
        reference = FoundReference.of(follower, own, relay.device)
        if work.plan.dropout_off:
            reference.replayer.dropout_off = DropoutOff()
        card = Scorecard(work.plan.options.waive)
        check = Check(
            plan=work.plan,
            reference=reference,
            card=card,
            tolerances={},
            replicated_buffers=frozenset(),
        )
        return cls(
            work=work,
            relay=relay,
            reference=reference,
            check=check,
            state=State(params=check.gathered([]), buffers=[], attributes=[[]]),
            inbox=Inbox(relay, Recordings(work.plan.layout, card), nullcontext),
        )

    def judge(self) -> Outcome:
        recordings = self.inbox.recordings
        updates = update_check(self.check)
        try:
            own: OwnUpdate | None = self.reference.own
            while own is not None:
                unread = self._set_up(own)
                del own
                updates.layout = self.check.layout
                updates.tolerances = self.check.tolerances
                with unless_read(self.check, unread, self.relay.latest):
                    self.state = check_step(self.check, updates, self.state, self.inbox)
                self.relay.step += 1
                own = self._next_update()
        except Mismatch as failure:
            return self._failed(failure)
        steps = self.relay.step
        for error in self.unmatched.values():
            if error is not None:
                raise error
        conclude_pass(self.check, updates, recordings, steps)
        return write_outcome(self.check, recordings, None, None, self._describe(), steps)

    def _set_up(self, own: OwnUpdate) -> list[Finding]:
        """Takes in the models that are new, or the ranks that are. Returns what is left open."""
        step = self.relay.step
        is_restart = step == self.relay.restart_at
        killed = self.check
        known = {*self.state.params, *(name for each in self.state.buffers for name in each)}
        if is_restart:
            size = len(self.relay.upcoming(SetupDone))
            self.inbox.recordings.start_over(Layout({"dp": size}, ("dp",)))
        self.relay.lead()
        with self.inbox.receive(SetupDone) as events:
            _require_same_models(events, own)
            buffers = {name for event in events for name in event.buffers}
            self.reference.begin_update(own, buffers, is_last=step + 1 == self.work.task.steps)
            self._update_check(events)
            require_process_group(self.check, events)
            if self.work.restart is not None and step <= self.work.restart.after:
                self._remember_weights(step)
            if is_restart:
                self._check_restart(killed, events)
            params = self.check.gathered(event.params for event in events)
            self.state = replace(
                self.state,
                params=params,
                buffers=[event.buffers for event in events],
                earlier_params=self._recent_params(params, own.optimizers),
            )
            if not step:
                self._remember_weights(step)
            self.reference.plain.load_params(params.tensors(), own.written_weights)
            return check_new_tensors(self.check, events, own, known)

    def _update_check(self, events: Sequence[SetupDone]) -> None:
        assert self.relay.layout is not None
        plain = self.reference.plain
        self.wrappers.update(name for event in events for name in event.wrappers)
        check = with_set_up(self.check, events)
        self.check = replace(
            check,
            plan=replace(check.plan, layout=self.relay.layout),
            tolerances=self._tolerances([*plain.first_names, *plain.buffer_names()]),
            replicated_buffers=frozenset(self._replicated(list(plain.buffer_names()))),
            units={} if plain.has_fsdp else check.units,
        )

    def _tolerances(self, names: Sequence[str]) -> dict[str, float]:
        found: dict[str, float] = {}
        for pattern, bound in self.work.plan.options.tolerances.items():
            found |= dict.fromkeys(self._matching("tolerances", pattern, names), float(bound))
        return found

    def _replicated(self, names: Sequence[str]) -> Iterator[str]:
        for pattern in self.work.plan.options.replicated_buffers:
            yield from self._matching("replicated_buffers", pattern, names)

    def _matching(self, option: str, pattern: str, names: Sequence[str]) -> Collection[str]:
        """A program's names come to light one by one, so a pattern has until the end to match."""
        try:
            found = matching(f"Options({option}=...)", pattern, names)
        except ValueError as error:
            self.unmatched.setdefault((option, pattern), error)
            return ()
        self.unmatched[option, pattern] = None
        return found

    def _recent_params(self, params: Gathered, optimizers: int) -> dict[int, Gathered]:
        """By step. A call's graph can outlive one update of each other optimizer."""
        if optimizers == 1:
            return {}
        step = self.relay.step
        earlier = self.state.earlier_params
        recent = {each: earlier[each] for each in earlier if each > step - optimizers}
        return recent | {step: params}

    def _remember_weights(self, step: int) -> None:
        if self.work.restart is not None:
            self.digests[step] = weights_digest(
                self.state.params.tensors(), self.reference.plain.params
            )

    def _check_restart(self, killed: Check, events: Sequence[SetupDone]) -> None:
        self.state = check_restart(killed, self.check, self.state, events, self.digests)
        self.state = replace(self.state, draws=())
        passes = self.relay.upcoming(BackwardDone)
        check_scaler(self.check.card, self.relay.killed, passes)
        check_rows_after_restart(self.check, self.relay.killed, passes)
        remark_on_random_state(self.check.card, self.relay.killed, passes)

    def _next_update(self) -> OwnUpdate | None:
        """`None` once the check is complete."""
        stop = self.reference.next
        if stop is None:
            return None
        step = self.relay.step
        events = self.relay.upcoming(SetupDone)
        ranks_ended = isinstance(events[0], Ended)
        if not ranks_ended and isinstance(stop.at, OwnUpdate):
            return stop.at
        restart = self.work.restart
        side = REFERENCE
        if ranks_ended:
            side = f"On the ranks (world size {len(events)})"
            if self.relay.killed and step == self.relay.restart_at:
                raise WorkerError(
                    f"After the restart: the program ended without making update {step}."
                )
        made = counted(step, "update")
        must_go_on = self.work.task.steps is not None and not self.work.may_end_sooner
        if must_go_on or (restart is not None and step <= restart.after):
            raise WorkerError(
                f"{side}: the program ended after {made}, before the check had. Let it run "
                "longer, or lower steps or Restart(after=...)."
            )
        if ranks_ended and self.check.history.follows_some_ranks:
            return None  # With fewer rows in an update, it has more updates and another result.
        if not ranks_ended or not isinstance(stop.at, Ended):
            where = side[0].lower() + side[1:]
            detail = f"{where} the program ends after {made}, and on the other side it goes on"
            ranks = range(len(events))
            self.check.card.fail(mismatch("data", step, "updates", ranks, "other_data", detail))
            return None
        self.inbox.line = ""
        tolerances = {**self.check.tolerances, **self._tolerances(list(stop.at.result))}
        check_result(replace(self.check, tolerances=tolerances), events, stop.at)
        return None

    def _failed(self, failure: Mismatch) -> Outcome:
        origin = None
        restart = self.work.restart
        if restart is not None and self.relay.step >= restart.after:
            failure.findings = after_restart(failure)
        elif isinstance(failure, PassMismatch):
            failure.findings, origin = find_origin(failure, self.relay.trace, nullcontext)
        checked = self._describe()
        if line := failure.line or self.inbox.line:
            first = failure.findings[0]
            detail = "; ".join(filter(None, [first.detail, f"at {line}"]))
            failure.findings[0] = replace(first, detail=detail)
        steps = self.work.task.steps or self.relay.step + 1
        return write_outcome(self.check, self.inbox.recordings, failure, origin, checked, steps)

    def _describe(self) -> dict[str, str]:
        function = "against" if self.work.task.function == "against" else "the same program"
        checked = {
            "wrapper": ", ".join(sorted(self.wrappers)) or "none of torch's",
            "reference": f"{function}, on one process",
        }
        if (restart := self.work.restart) is not None:
            size = restart.world_size or self.work.plan.layout.world_size
            checked["restart"] = f"before update {restart.after}, on {counted(size, 'rank')}"
        return checked


def _require_same_models(events: Sequence[SetupDone], own: OwnUpdate) -> None:
    everywhere = [own.known, *(event.namings for event in events)]
    for key in (*(key for event in events for key in event.trained), *own.trained):
        if not all(key in known for known in everywhere):
            names = some(sorted(str(name) for name in key.parameters), 2)
            reason = f"it trains a set of parameters ({names}) that not every process has"
            raise CannotCheck(NOT_WHOLE.format(reason))
    if own.misfits:
        reason = f"the ranks hold {some(own.misfits, 2)} in another shape than one process does"
        raise CannotCheck(NOT_WHOLE.format(reason))
