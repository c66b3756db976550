"""The call for a whole program."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gradparity._batches.batches import Feed
from gradparity._check import as_instance, as_precision, as_probes, deliver, require_signature
from gradparity._checker.plan import Plan
from gradparity._errors import HealthCheckError, WorkerError
from gradparity._files.guard import private_copy, real_path
from gradparity._launch.devices import default_world_size, resolve_device
from gradparity._launch.isolation import keeping_environment
from gradparity._mesh import make_layout, require_count
from gradparity._options import Options, Precision, Reference, Restart, as_restart
from gradparity._report.report import Report
from gradparity._runs.program import Programs, run_check

_OPTIONS_USED = (
    "seed",
    "timeout",
    "env",
    "fresh_interpreters",
    "replicated_buffers",
    "tolerances",
    "verbose",
    "waive",
    "writable",
)


def check_training(
    train: Callable[..., Any],
    steps: int | None = None,
    *,
    against: Callable[..., Any] | None = None,
    world_size: int = 2,
    restart: Restart | None = None,
    device: str = "auto",
    precision: Precision | torch.dtype | None = None,
    probes: Iterable[str] = (),
    options: Options | None = None,
) -> Report:
    """Runs a training program on ranks and on one process, and checks that both train alike.

    Each run has a private view of the working directory, and cannot change the caller's files.

    Args:
        train: `()` or `(ctx)`. Runs on each rank with torchrun's variables and no process group,
            and with a world size of 1 as the reference.
        steps: The updates to check before the program is stopped. With `None` it runs to its end,
            and what it returns is compared too.
        against: Another function to be the reference.
        world_size: The number of ranks.
        restart: Kills the ranks at one update, and runs `train` again.
        device: `"cpu"`, `"cuda"` (skips the test if there is no GPU) or `"auto"`.
        precision: Where the ranks may round more coarsely than the reference.
        probes: Any of `"sharding"`, `"collectives"` and `"memory"`, to be recorded in the report.
        options: Of these, `seed`, `timeout`, `env`, `fresh_interpreters`, `replicated_buffers`,
            `tolerances`, `verbose`, `waive` and `writable`.

    Raises:
        ParityError: The ranks do not train like one process.
        WorkerError: The program raised, died, hung or ended early, on the side that is named.
        HealthCheckError: The program cannot be followed, or the check would prove nothing.
    """
    __tracebackhide__ = True
    programs = describe_programs(
        train,
        steps,
        against=against,
        world_size=world_size,
        restart=restart,
        device=device,
        precision=precision,
        probes=probes,
        options=options,
    )
    return deliver(run_programs(programs))


def describe_programs(
    train: Callable[..., Any],
    steps: int | None,
    *,
    world_size: int,
    restart: Restart | None,
    device: str,
    options: Options | None,
    against: Callable[..., Any] | None = None,
    precision: Precision | torch.dtype | None = None,
    probes: Iterable[str] = (),
    may_end_sooner: bool = False,
) -> Programs:
    """Raises `TypeError` or `ValueError` for an argument that cannot be used."""
    __tracebackhide__ = True
    functions = {"train": train} if against is None else {"train": train, "against": against}
    for name, function in functions.items():
        if isinstance(function, str | os.PathLike):
            raise TypeError(
                f"{name} must be a function. For a script, pass lambda: run_script(path)."
            )
        require_signature(name, function, "", "ctx")
    steps = None if steps is None else require_count("steps", steps)
    plan = Plan(
        layout=make_layout(require_count("world_size", world_size), None, None),
        feed=Feed([], "the program's own"),
        accumulate=1,
        reference=Reference(),
        precision=as_precision(precision),
        probes=as_probes(probes),
        options=as_instance("options", options, Options),
    )
    restart = as_restart(restart, steps)
    _require_applicable(plan.options, restart)
    return Programs(
        plan=plan,
        functions=functions,
        steps=steps,
        may_end_sooner=may_end_sooner,
        restart=restart,
        device=resolve_device(device),
    )


def run_programs(programs: Programs) -> Report:
    __tracebackhide__ = True
    try:
        with keeping_environment():
            return run_check(programs)
    except (HealthCheckError, WorkerError) as error:
        # These say all there is to say. Our own frames would only bury the user's line.
        raise error.with_traceback(None) from None


def run_script(path: str | os.PathLike[str], *args: object) -> None:
    """Runs a file as `__main__` in this process, as `python path args...` would."""
    __tracebackhide__ = True
    script = Path(path).absolute()
    if not script.is_file():
        raise FileNotFoundError(f"run_script found no file {script}.")
    source = real_path(script.resolve())
    main = ModuleType("__main__")
    # What it saves beside itself is then private, like what it saves by a relative path.
    main.__file__ = str(private_copy(script))
    # Under its real name, which tracebacks must still find after the check.
    code = compile(script.read_bytes(), source, "exec", dont_inherit=True)
    with ExitStack() as restoring:
        restoring.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        restoring.callback(setattr, sys, "argv", sys.argv)
        restoring.callback(sys.path.__setitem__, slice(None), list(sys.path))
        sys.modules["__main__"] = main
        sys.argv = [main.__file__, *map(str, args)]
        sys.path.insert(0, str(source.parent))
        try:
            exec(code, vars(main))
        except SystemExit as exit_:
            if exit_.code:
                raise


def _require_applicable(options: Options, restart: Restart | None) -> None:
    __tracebackhide__ = True
    if default_world_size() is not None:
        raise ValueError(
            "check_training starts ranks of its own, but this process is in a process group. Call "
            "it from plain python or pytest, not under torchrun."
        )
    if restart is not None and (restart.mesh or restart.save):
        raise ValueError(
            "A program makes its own mesh and its own checkpoints, so check_training takes only "
            "Restart(after, world_size=...). Save into ctx.folder, and load from it."
        )
    defaults = Options()
    for field in dataclasses.fields(Options):
        name = field.name
        if name not in _OPTIONS_USED and getattr(options, name) != getattr(defaults, name):
            raise ValueError(
                f"Options({name}=...) is for check_parity: a program decides that for itself. "
                f"check_training takes {', '.join(_OPTIONS_USED)}."
            )
