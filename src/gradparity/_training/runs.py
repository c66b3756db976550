"""Starts the runs of a program as torchrun would: its ranks, its reference, and the replays."""

from __future__ import annotations

import socket
import uuid
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from gradparity._errors import CannotCheck, WorkerError
from gradparity._files.guard import Guard
from gradparity._launch.contract import Program
from gradparity._launch.devices import Placement
from gradparity._launch.local import LocalLauncher
from gradparity._launch.local_ranks import LocalRanks
from gradparity._tolerance.noise import Perturbation
from gradparity._training import compat
from gradparity._training.events import Ended, Finish, Lead, OwnBackward, Refusal, Task, Waiting
from gradparity._training.reference import run_reference


@dataclass
class Run:
    """The processes of one run. Its errors say which run it is."""

    side: str
    ranks: LocalRanks
    stop: ExitStack
    guard: Guard

    def gather(self) -> list[Any]:
        __tracebackhide__ = True
        try:
            events = self.ranks.gather()
        except WorkerError as error:
            raise WorkerError(self.guard.with_real_paths(f"{self.side}: {error}")) from None
        self.guard.raise_if_refused()
        for event in events:
            if isinstance(event, Refusal):
                raise CannotCheck(
                    f"{event.reason}. Or give the step to check_parity, through gradparity.Setup."
                )
        return events

    def next(self) -> Any:
        __tracebackhide__ = True
        return self.gather()[0]

    def answer(self, value: object) -> None:
        self.ranks.answer(value)


def start_run(
    launcher: LocalLauncher,
    program: Program,
    task: Task,
    side: str,
    guard: Guard,
    cleanup: ExitStack,
) -> Run:
    """`cleanup` stops it, unless its own `stop` has."""
    stop = cleanup.enter_context(ExitStack())
    shared = {
        "MASTER_PORT": str(stop.enter_context(_hosted_store())),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": str(int(task.restarted)),
        "TORCHELASTIC_MAX_RESTARTS": str(int(task.restarted or task.kill_at is not None)),
    }
    placement = launcher.placement
    ranks = stop.enter_context(
        launcher.start(
            program,
            [task] * placement.world_size,
            lambda rank: shared | _machine(placement, rank),
            task.confinement,
        )
    )
    return Run(side, ranks, stop, guard)


def _machine(placement: Placement, rank: int) -> dict[str, str]:
    """Ranks that share GPUs pose as several machines, since a framework wants one GPU for each."""
    size = placement.world_size
    local = len(set(placement.gpus)) or size
    machine = rank // local
    return {
        "LOCAL_WORLD_SIZE": str(min(local, size - machine * local)),
        "GROUP_RANK": str(machine),
        "GROUP_WORLD_SIZE": str(-(-size // local)),
        "ROLE_RANK": str(rank),
        "ROLE_WORLD_SIZE": str(size),
    }


@contextmanager
def _hosted_store() -> Iterator[int]:
    """The store that torchrun's agent would host, and its port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = compat.tcp_store(port, listener.detach())
    try:
        yield port
    finally:
        del store


@dataclass(frozen=True)
class Variant:
    """How a replay differs from the reference."""

    perturbation: Perturbation | None = None
    takes_inputs: bool = False
    reseeds: bool = False

    @property
    def recurs(self) -> bool:
        """Whether a check that passes may need it at each update, so that it is worth keeping."""
        is_first_round = self.perturbation is None or abs(self.perturbation.strength) == 1
        return is_first_round and not self.reseeds

    def opposite(self) -> Variant | None:
        if self.perturbation is None or self.perturbation.strength != 1:
            return None
        return replace(self, perturbation=replace(self.perturbation, strength=-1))


@dataclass
class _Replay:
    run: Run
    next_step: int
    is_waiting: bool = False
    """Whether it stands before the optimizer of the update before that."""


@dataclass
class Replays:
    """Further runs of the reference, which are started only when a comparison needs them.

    A replay makes the earlier updates on its own, which brings it to the right place in the data,
    and then takes the ranks' weights. With several optimizers, a gradient may come from a forward
    of the update before, so it follows one update for each of them.
    """

    launcher: LocalLauncher
    task: Task
    guard: Guard
    cleanup: ExitStack
    _leads: deque[tuple[int, Lead]] = field(default_factory=deque)
    _kept: dict[Variant, _Replay] = field(default_factory=dict)

    def remember(self, step: int, lead: Lead, optimizers: int) -> None:
        """`lead` has all of the ranks' state, and their inputs."""
        self._leads.append((step, lead))
        while len(self._leads) > max(optimizers, 1):
            self._leads.popleft()

    def backward(self, variant: Variant, unit: float) -> OwnBackward:
        """Of the latest update."""
        leads = {
            step: replace(
                lead,
                state=dict(lead.state or {}),
                inputs=lead.inputs if variant.takes_inputs else None,
                perturbation=variant.perturbation,
                unit=unit,
                reseeds=variant.reseeds,
            )
            for step, lead in self._leads
        }
        with self._replay(variant) as replay:
            return self._advance(replay, leads)  # type: ignore[no-any-return]

    def result(self, finish: Finish) -> Ended:
        """What the program returns if the latest update was its last."""
        variant = Variant(finish.perturbation)
        with self._replay(variant) as replay:
            self._advance(replay, {})
            replay.run.answer(finish)
            while isinstance(event := replay.run.next(), Waiting):
                replay.run.answer(self.idle_lead())
        self._kept.pop(variant, None)
        replay.run.stop.close()
        return event if isinstance(event, Ended) else self._lost()

    @contextmanager
    def _replay(self, variant: Variant) -> Iterator[_Replay]:
        replay = self._kept.pop(variant, None) or self._start()
        if (opposite := variant.opposite()) and opposite not in self._kept:
            self._kept[opposite] = self._start()  # It is asked for next, and catches up meanwhile.
        yield replay
        if variant.recurs:
            self._kept[variant] = replay
        else:
            replay.run.stop.close()

    def _start(self) -> _Replay:
        confinement = self.guard.new_run(f"replay-{uuid.uuid4().hex[:6]}")
        side = "In a further run of the reference (world size 1), made to measure rounding"
        task = replace(
            self.task, confinement=confinement, is_replay=True, follows_from=self._leads[0][0]
        )
        run = start_run(self.launcher, run_reference, task, side, self.guard, self.cleanup)
        return _Replay(run, task.follows_from)

    def _advance(self, replay: _Replay, leads: Mapping[int, Lead]) -> Any:
        event = None
        for step in range(replay.next_step, self._leads[-1][0] + 1):
            if replay.is_waiting:
                replay.run.answer(None)
            replay.next_step, replay.is_waiting = step + 1, True
            if not isinstance(replay.run.next(), Waiting):
                self._lost()
            replay.run.answer(leads.get(step) or self.idle_lead())
            if isinstance(event := replay.run.next(), Ended):
                self._lost()
        return event

    def idle_lead(self) -> Lead:
        latest = self._leads[-1][1]
        return Lead(namings=latest.namings, freezes_norms=latest.freezes_norms)

    def _lost(self) -> Any:
        raise CannotCheck(
            "a second run on one process made another number of updates than the first. Keep "
            "checkpoints in ctx.folder, which is new for each run.",
            "unrepeatable_reference",
        )
