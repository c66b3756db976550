"""A run of `check_training`, in the caller: it starts the program as torchrun would, and relays.

The checker is in the reference's process, beside the models that it replays the ranks' calls on.
"""

from __future__ import annotations

import socket
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from gradparity._checker.plan import Plan
from gradparity._drivers import compat
from gradparity._drivers.program import Task, run_ranks
from gradparity._errors import WorkerError
from gradparity._files.guard import Guard, guarding
from gradparity._launch.contract import Job, Program
from gradparity._launch.devices import Placement, place_alone
from gradparity._launch.failures import paragraphs
from gradparity._launch.forking import preload_next_time
from gradparity._launch.local import LocalLauncher
from gradparity._launch.local_ranks import LocalRanks
from gradparity._mesh import Layout
from gradparity._options import Restart
from gradparity._record.monitor import CollectiveMonitor
from gradparity._reference.following import Width
from gradparity._report.progress import Progress
from gradparity._report.report import Report
from gradparity._runs.in_reference import REFERENCE, ProgramWork, run_reference
from gradparity._runs.outcome import Outcome, with_masks_if_possible
from gradparity._runs.relay import Finished, Gather, Relaunch, Turn

_NEEDS_SEVERAL_RANKS = (
    "The ranks got further than this. If the program refuses a single rank, let it run on one, or "
    "give check_training a function for one process with against=. If an assert refuses it, "
    "python -O -m gradparity leaves that out."
)


@dataclass(frozen=True, kw_only=True)
class Programs:
    """What the user asked for."""

    plan: Plan
    functions: Mapping[str, Callable[..., Any]]
    """`train`, and `against` if it was given."""
    steps: int | None
    may_end_sooner: bool
    restart: Restart | None
    device: Any

    def launcher(self, size: int, label: str) -> LocalLauncher:
        job = Job(
            Layout({"dp": size}, ("dp",)),
            self.device,
            self.plan.options,
            self.functions,
            CollectiveMonitor() if size > 1 else None,
            notes_warnings=True,
            is_quiet=not self.plan.options.verbose,
            receives_on_gpu=self.device == "cuda" and label != "reference",
        )
        return replace(LocalLauncher.prepare(job, joins_group=False), label=label)


def run_check(programs: Programs) -> Report:
    options = programs.plan.options

    writable = [str(path) for path in options.writable]
    width = Width.LOADERS

    def run(dropout_off: bool) -> Outcome:
        nonlocal width
        plan = replace(programs.plan, dropout_off=dropout_off)
        while True:
            with guarding(options.env, writable) as guard, ExitStack() as running:
                run = _Serving(replace(programs, plan=plan), width, guard, running)
                outcome = run.serve()
            if isinstance(outcome, Outcome):
                break
            width = outcome
        notes = dict.fromkeys([*outcome.report.notes, *run.notes])
        return replace(outcome, report=replace(outcome.report, notes=list(notes)))

    return with_masks_if_possible(run, options.waive)


@dataclass
class _Serving:
    programs: Programs
    width: Width
    guard: Guard
    running: ExitStack
    notes: list[str] = field(default_factory=list)
    _ranks_running: ExitStack = field(default_factory=ExitStack)
    _side: str = ""
    _is_tracing: bool = False
    _has_asked: bool = False

    def serve(self) -> Outcome | Width:
        """Does what the reference's process asks, until it has a verdict or wants another run."""
        __tracebackhide__ = True
        self.running.enter_context(self._ranks_running)
        self._start()
        progress = self.running.enter_context(Progress(self.programs.steps))
        is_timed = True
        with ExitStack() as forwarded:
            while True:
                with self._naming(REFERENCE, self._advice_on_one_process):
                    (request,) = self._reference.gather(is_timed)
                forwarded.close()
                if isinstance(request, Finished):
                    break
                if isinstance(request, Turn):
                    is_timed = request.is_programs
                    progress.show(request.step)
                elif isinstance(request, Gather):
                    self._reference.answer(self._next_round(forwarded))
                else:
                    self._relaunch(request)
                    self._reference.answer(None)
        preload_next_time(request.imported)
        if request.error is not None:
            raise request.error from RuntimeError(request.trace) if request.trace else None
        return request.value  # type: ignore[no-any-return]

    def _start(self) -> None:
        programs = self.programs
        plan = programs.plan
        size = plan.layout.world_size
        self._launcher = replace(programs.launcher(size, "rank {}"), notes=self.notes)
        if self._launcher.placement.shares_gpus:
            self.notes.append(self._launcher.placement.sharing_note())
        self._task = Task(
            function="train",
            confinement=self.guard.new_run("ranks"),
            seed=plan.options.seed,
            steps=programs.steps,
            dropout_off=plan.dropout_off,
            width=self.width,
            probes=plan.probes,
        )
        task = replace(self._task, kill_at=programs.restart.after if programs.restart else None)
        self._side = f"On the ranks (world size {size})"
        self._ranks = _start(self._launcher, run_ranks, task, task, self._ranks_running)
        # Sums are cut by the number of threads: with the ranks' number, results match to the bit.
        alone = replace(programs.launcher(1, "reference"), threads=self._launcher.threads)
        alone.placement = place_alone(self._launcher.device, plan.options.env)
        function = "against" if "against" in programs.functions else "train"
        task = replace(self._task, function=function, confinement=self.guard.new_run("reference"))
        work = ProgramWork(plan, task, programs.restart, programs.may_end_sooner)
        self._reference = _start(alone, run_reference, task, work, self.running)

    def _relaunch(self, request: Relaunch) -> None:
        self._ranks_running.close()
        task = replace(self._task, **request.changes)
        launcher = self._launcher
        if task.restarted:
            assert self.programs.restart is not None
            size = self.programs.restart.world_size or launcher.job.layout.world_size
            launcher = launcher.for_layout(Layout({"dp": size}, ("dp",)))
            launcher.label = "restarted rank {}"
            self._side = "After the restart"
        else:
            task = replace(task, confinement=self.guard.new_run("ranks"))
            self._is_tracing = True
        self._ranks = _start(launcher, run_ranks, task, task, self._ranks_running)

    def _next_round(self, forwarded: ExitStack) -> Any:
        __tracebackhide__ = True
        self._has_asked = True
        try:
            with self._naming(self._side):
                return forwarded.enter_context(self._ranks.forwarding())
        except WorkerError as error:
            if not self._is_tracing:  # There the verdict stands, and only its origin is lost.
                raise
            return error

    def _advice_on_one_process(self) -> str:
        if "against" in self.programs.functions or not self._ranks_have_trained():
            return ""
        return _NEEDS_SEVERAL_RANKS

    def _ranks_have_trained(self) -> bool:
        """For a reference that has failed before it asked for them. Their own error comes first."""
        if self._has_asked:
            return False
        with ExitStack() as forwarded:
            self._next_round(forwarded)
        return True

    @contextmanager
    def _naming(self, side: str, advise: Callable[[], str] = str) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except WorkerError as error:
            text = paragraphs(f"{side}: {error}", advise())
            raise WorkerError(self.guard.with_real_paths(text)) from None
        self.guard.raise_if_refused()


def _start(
    launcher: LocalLauncher, program: Program, task: Task, payload: Any, running: ExitStack
) -> LocalRanks:
    shared = {
        "MASTER_PORT": str(running.enter_context(_hosted_store())),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": str(int(task.restarted)),
        "TORCHELASTIC_MAX_RESTARTS": str(int(task.restarted or task.kill_at is not None)),
    }
    placement = launcher.placement
    payloads = [payload] * placement.world_size
    return running.enter_context(
        launcher.start(
            program, payloads, lambda rank: shared | _machine(placement, rank), task.confinement
        )
    )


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
