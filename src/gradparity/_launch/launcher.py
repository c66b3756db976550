"""Chooses where a job runs, and keeps its reference out of the ranks' reach.

Usually the ranks are new processes, and the reference runs in the caller. Under torchrun the caller
is a rank, so it is the reference that gets a new process, and rank 0 passes its requests on.
"""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from gradparity._errors import HealthCheckError, WorkerError
from gradparity._launch import compat
from gradparity._launch.contract import Job, Launcher, Program, Ranks
from gradparity._launch.devices import Placement, default_world_size, reference_device_in_place
from gradparity._launch.in_place import launch_in_place, sendable
from gradparity._launch.local import LocalLauncher, Unconfirmed
from gradparity._launch.local_ranks import LocalRanks
from gradparity._launch.pickling import unpicklable
from gradparity._launch.transport import Message, as_original, code_in, seal, unseal
from gradparity._mesh import Context, Layout

T = TypeVar("T")

_NO_GROUP = "process group has not been initialized"


def launch(job: Job, work: Callable[[Launcher], T]) -> T:
    """Returns `work(launcher)`.

    Where the caller is a rank of a process group, the job runs on that group: `work` runs once,
    and every rank gets its result or its exception.
    """
    __tracebackhide__ = True
    if default_world_size() is None:
        # From one state: the first attempt may have changed what the arguments hold.
        launcher = LocalLauncher.prepare(job)
        fresh = replace(launcher, notes=list(launcher.notes), takes_kept_ranks=False)
        with suppress(Unconfirmed):
            return work(launcher)
        return work(fresh)
    return launch_in_place(job, partial(_work_apart, job, work) if job.has_reference else work)


class _Request(NamedTuple):
    """From the reference's process to rank 0: "start", "gather", "finish", "stop" or "end"."""

    action: str
    content: Any = None


class _Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    trace: str = ""

    def result(self) -> Any:
        __tracebackhide__ = True
        if self.error is None:
            return self.value
        raise self.error from RuntimeError(self.trace) if self.trace else None


def _wants_a_group(error: BaseException | None) -> bool:
    """Code that was written for torchrun may take one for granted, as `dist.get_rank()` does."""
    return _NO_GROUP in str(error) and not isinstance(error, WorkerError)


def _work_apart(job: Job, work: Callable[[Launcher], T], leader: Launcher) -> T:
    __tracebackhide__ = True
    launcher, sealed_work = _prepare_reference(job, work, leader)
    with launcher.start(_reference_program, [(sealed_work, tuple(leader.notes))]) as reference:
        try:
            request = reference.gather()[0]
        except WorkerError as error:
            raise _about_the_reference(error) from None
        return _serve(request, reference, leader)  # type: ignore[no-any-return]


def _prepare_reference(
    job: Job, work: Callable[[Launcher], Any], leader: Launcher
) -> tuple[LocalLauncher, Message]:
    """A launcher of one process, which is told that it is a world of its own."""
    arguments = {
        name: _stand_in(value) if name in job.ranks_only else value
        for name, value in job.arguments.items()
    }
    try:
        # Classes among the arguments come back as themselves, as those of the batches must.
        sealed_work = seal(work)
        arguments["code"] = code_in(work)
    except Exception as error:
        raise unpicklable("inputs", error) from None
    alone = replace(
        job,
        layout=Layout({"dp": 1}, ("dp",)),
        options=replace(job.options, timeout=math.inf),
        arguments=arguments,
        monitor=None,
        notes_warnings=False,
        receives_on_gpu=False,
    )
    launcher = LocalLauncher.prepare(alone, joins_group=False)
    device = reference_device_in_place(leader.device)
    placement = Placement(1, () if device.type == "cpu" else (device.index,))
    launcher = replace(launcher, placement=placement, threads=leader.threads, label="reference")
    return launcher, sealed_work


def _stand_in(function: Any) -> Callable[..., None]:
    """Has the name of an argument that stays on the ranks, for the report."""

    def stand_in(*arguments: object) -> None:
        raise RuntimeError("This function is only for the ranks.")

    for attribute in ("__name__", "__qualname__"):
        setattr(stand_in, attribute, getattr(function, attribute, type(function).__name__))
    return stand_in


def _serve(request: _Request, reference: LocalRanks, leader: Launcher) -> Any:
    """On rank 0: does what the reference's process asks, until its work has ended."""
    __tracebackhide__ = True
    ranks: Any = None
    with ExitStack() as running:
        while request.action != "end":
            value = None
            try:
                if request.action == "start":
                    program, payloads = unseal(request.content, as_original)
                    ranks = running.enter_context(leader.start(program, payloads))
                elif request.action == "stop":
                    running.close()
                    value = reference.describe_missed()
                else:
                    value = getattr(ranks, request.action)()
            except WorkerError as error:
                reference.answer(_Outcome(error=error))
            else:
                reference.answer(_Outcome(value))
            try:
                request = reference.gather()[0]
            except WorkerError as error:
                raise _about_the_reference(error) from None
    return request.content.result()


def _about_the_reference(error: WorkerError) -> WorkerError:
    return WorkerError(str(error).replace("Rank 0", "The reference's process"))


def _reference_program(
    ctx: Context, arguments: Mapping[str, Any], payload: tuple[Message, Sequence[str]], emit: Any
) -> None:
    work = unseal(payload[0], as_original)
    notes = list(payload[1])
    users = {name: value for name, value in arguments.items() if name != "code"}
    launcher = _RemoteLauncher(users, ctx.device, torch.get_num_threads(), notes, emit.ask)
    outcome = _attempt(work, launcher)
    if _wants_a_group(outcome.error):
        dist.init_process_group("gloo", store=compat.memory_store(), rank=0, world_size=1)
        notes.append("The reference asked for a process group, and got one of a single rank.")
        outcome = _attempt(work, launcher)
    emit(_Request("end", outcome))


def _attempt(work: Callable[[Launcher], Any], launcher: Launcher) -> _Outcome:
    try:
        return _Outcome(work(launcher))
    except (HealthCheckError, WorkerError) as error:
        return _Outcome(error=error)
    except BaseException as error:
        trace = f"In the reference's process:\n{traceback.format_exc()}"
        return _Outcome(error=sendable(error), trace=trace)


@dataclass
class _RemoteLauncher:
    """In the reference's process: stands for rank 0's launcher, and for its ranks."""

    arguments: Mapping[str, Any]
    device: torch.device
    threads: int
    notes: list[str]
    ask: Callable[[_Request], _Outcome]
    are_ahead: bool = False

    @contextmanager
    def start(self, program: Program, payloads: Sequence[Any]) -> Iterator[Ranks]:
        # Sealed, so that the batches keep their memory format and their need of a gradient.
        self.ask(_Request("start", seal((program, payloads)))).result()
        try:
            yield self
        finally:
            missed = self.ask(_Request("stop")).result()
            self.notes += [note for note in missed if note not in self.notes]

    def gather(self) -> list[Any]:
        return self.ask(_Request("gather")).result()  # type: ignore[no-any-return]

    def finish(self) -> None:
        self.ask(_Request("finish")).result()
