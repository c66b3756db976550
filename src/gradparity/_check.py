"""The one call."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import nn

from gradparity._batches.batches import Feed
from gradparity._batches.inputs import read_inputs
from gradparity._checker.plan import Plan
from gradparity._checker.readings import unjoinable
from gradparity._drivers.checkpoints import (
    Checkpointing,
    Resumption,
    load_checkpoint,
    save_checkpoint,
)
from gradparity._errors import HealthCheckError, ParityError, ParityWarning, WorkerError
from gradparity._files.janitor import Janitor
from gradparity._launch.contract import Job
from gradparity._launch.devices import callers_device, default_world_size, resolve_device
from gradparity._launch.isolation import Isolation, keeping_environment
from gradparity._launch.launcher import launch
from gradparity._launch.pickling import SourceFiles, dump_arguments
from gradparity._listeners import announce
from gradparity._mesh import Layout, make_layout, require_count
from gradparity._options import (
    Options,
    Precision,
    Reference,
    Restart,
    as_restart,
    require_callable,
    reuses_ranks,
)
from gradparity._randomness import derive_seed, seed_all
from gradparity._record.monitor import CollectiveMonitor
from gradparity._reference.recipe import Recipe
from gradparity._report.report import Report
from gradparity._runs.wrapper import WrapperWork, run_check


def check_parity(
    ref_builder: Callable[[], nn.Module],
    dist_wrapper: Callable[..., Any],
    optim: Callable[..., Any],
    inputs: Any,
    steps: int = 3,
    *,
    loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
    after_backward: Callable[..., Any] | None = None,
    after_step: Callable[..., Any] | None = None,
    accumulate: int = 1,
    world_size: int | None = None,
    mesh: Mapping[str, int] | None = None,
    device: str = "auto",
    reference: Reference | None = None,
    precision: Precision | torch.dtype | None = None,
    probes: Iterable[str] = (),
    restart: Restart | None = None,
    options: Options | None = None,
) -> Report:
    """Trains the wrapped model on real ranks, and checks each stage against the plain model.

    Args:
        ref_builder: Returns a fresh model. Called under one seed here and on every rank.
        dist_wrapper: `(model)` or `(model, ctx)`, run on every rank. Returns a module, a `Setup`,
            or `None` if it works in place.
        optim: `(params)` or `(model)`. Returns an optimizer or `(optimizer, scheduler)`.
        inputs: One global batch, an iterable of them, or `f(step, rank)` for one data rank's.
        steps: How many steps to check.
        loss_fn: `(model, batch)`, returning a scalar. By default the output's `loss`, or a random
            projection of the output.
        after_backward: Runs on both sides before the optimizer, for example to clip.
        after_step: Runs on both sides after the optimizer.
        accumulate: Micro-batches a step.
        world_size: The number of data ranks, 2 by default.
        mesh: Axis names and sizes, such as `{"dp": 2, "tp": 2}`.
        device: `"cpu"`, `"cuda"` (skips the test if there is no GPU) or `"auto"`.
        reference: How the plain model is run.
        precision: Where the ranks may round more coarsely than the reference.
        probes: Any of `"sharding"`, `"collectives"` and `"memory"`, to be recorded in the report.
        restart: Saves a checkpoint before one step, and goes on from it on new ranks.
        options: What is rarely touched.

    Raises:
        ParityError: The set-up does not train like the plain model.
        WorkerError: A rank raised, died or hung.
        HealthCheckError: The check would prove nothing.
    """
    __tracebackhide__ = True
    recipe = Recipe(ref_builder, dist_wrapper, optim, loss_fn, after_backward, after_step)
    check_recipe(recipe)
    if callable(inputs) and not isinstance(inputs, Iterable):
        require_signature("inputs", inputs, "step, rank", remedy=_INPUTS_REMEDY)
    steps = require_count("steps", steps)
    accumulate = require_count("accumulate", accumulate)
    options = as_instance("options", options, Options)
    reference = as_instance("reference", reference, Reference)
    precision = as_precision(precision)
    probes = as_probes(probes)
    if world_size is None and mesh is None:
        world_size = default_world_size()
    layout = make_layout(world_size, mesh, options.data_axes)
    kind = resolve_device(device)
    restart = as_restart(restart, steps)
    if restart is not None and isinstance(inputs, Iterator):  # It is read for each layout.
        inputs = list(islice(inputs, steps))

    seed = options.seed
    split = options.split
    move = options.move_inputs

    def read_for(layout: Layout) -> Feed:
        own_device = callers_device(kind)
        with Isolation(own_device)():
            seed_all(derive_seed(seed, "inputs"), own_device)
            feed = read_inputs(
                inputs, steps, layout.dp_size, accumulate, split, on_cpu=kind == "cpu", move=move
            )
        _require_joinable(feed, reference)
        return feed

    with keeping_environment(), _resumption(restart, layout, options, read_for) as resumption:
        feed = read_for(layout)
        options = replace(options, split=None)  # It has done its work, so it need not pickle.
        plan = Plan(
            layout,
            feed,
            accumulate,
            reference,
            precision,
            probes,
            options,
        )
        job = Job(
            layout,
            kind,
            options,
            recipe.arguments(),
            CollectiveMonitor(),
            notes_warnings=True,
            has_reference=True,
            receives_on_gpu=kind == "cuda",
            # What an earlier check allocated for good, such as a workspace, would be missing.
            reuses_ranks=reuses_ranks(options) and "memory" not in probes and restart is None,
            ranks_only=("dist_wrapper",),
        )
        report = _launch(WrapperWork(plan, default_world_size() is not None, resumption), job)
    return deliver(report)


def deliver(report: Report) -> Report:
    """Raises a failure, and warns of each caveat at the line that called the check."""
    __tracebackhide__ = True
    announce(report)
    if not report.passed:
        raise ParityError(report)
    for name, text in report.caveats.items():
        warnings.warn(ParityWarning(name, text), stacklevel=3)
    return report


@contextmanager
def _resumption(
    restart: Restart | None, layout: Layout, options: Options, read_for: Callable[[Layout], Feed]
) -> Iterator[Resumption | None]:
    __tracebackhide__ = True
    if restart is None:
        yield None
        return
    if default_world_size() is not None:
        raise ValueError(
            "A restart needs new ranks, but this process is in a process group. Call check_parity "
            "from plain python or pytest, not under torchrun."
        )
    before = layout
    if restart.mesh is not None:
        layout = make_layout(restart.world_size, restart.mesh, options.data_axes)
    elif restart.world_size not in (None, layout.world_size):
        if len(layout.axes) > 1:
            raise ValueError("With a mesh of several axes, give the new one as Restart(mesh=...).")
        layout = replace(layout, axes=dict.fromkeys(layout.axes, restart.world_size or 1))
    save = restart.save or partial(save_checkpoint, reshards=layout != before)
    load = restart.load or partial(load_checkpoint, reshards=layout != before)
    for name, function in {"Restart(save=...)": save, "Restart(load=...)": load}.items():
        require_signature(name, function, "model, ctx", "model")
        dump_arguments({name: function}, SourceFiles())
    with Janitor() as janitor:
        folder = janitor.new_folder()
        saving = Checkpointing(save, folder, False)
        loading = Checkpointing(load, folder, True)
        yield Resumption(restart.after, layout, read_for(layout), saving, loading)


def _launch(work: WrapperWork, job: Job) -> Report:
    __tracebackhide__ = True
    try:
        return launch(job, partial(run_check, work))
    except (HealthCheckError, WorkerError) as error:
        # These say all there is to say. Our own frames would only bury the user's line.
        raise error.with_traceback(None) from None


def _require_joinable(feed: Feed, reference: Reference) -> None:
    obstacles = [step.obstacle for step in feed.steps if not step.joins]
    if obstacles and reference.batch in ("global", "across_ranks"):
        raise unjoinable(reference.batch, obstacles[0])


PROBES = ("sharding", "collectives", "memory")
T = TypeVar("T")
_BIND_REMEDY = "Bind any other arguments with functools.partial or a lambda."
_INPUTS_REMEDY = (
    "A function gives one data rank's batch. For a global batch for each step, pass a list: "
    "[make_batch(step) for step in range(steps)]."
)


def check_recipe(recipe: Recipe) -> None:
    if isinstance(recipe.ref_builder, nn.Module):
        raise TypeError(
            "ref_builder is a model, but each rank must build its own. Pass a function that "
            "returns a fresh one, such as the class or lambda: MyModel(...)."
        )
    if isinstance(recipe.dist_wrapper, nn.Module):
        raise TypeError(
            "dist_wrapper is a module, but it must be a function that wraps one on each rank, "
            "such as DistributedDataParallel, fully_shard or lambda model: ..."
        )
    if isinstance(recipe.optim, torch.optim.Optimizer):
        raise TypeError(
            "optim is an optimizer instance, but each rank needs its own. Pass the class, or a "
            "function of the parameters, such as functools.partial(torch.optim.AdamW, lr=1e-3)."
        )
    if isinstance(recipe.loss_fn, nn.Module) and type(recipe.loss_fn).__name__.endswith("Loss"):
        raise TypeError(
            "loss_fn is a criterion, but it must call the model itself: pass "
            "lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    require_signature("ref_builder", recipe.ref_builder, "")
    require_signature("dist_wrapper", recipe.dist_wrapper, "model", "model, ctx")
    require_signature("optim", recipe.optim, "params")
    if recipe.loss_fn is not None:
        require_signature("loss_fn", recipe.loss_fn, "model, batch")
    for name in ("after_backward", "after_step"):
        if (hook := getattr(recipe, name)) is not None:
            require_signature(name, hook, "model", "model, ctx")


def require_signature(
    argument: str, function: Callable[..., Any], *forms: str, remedy: str = _BIND_REMEDY
) -> None:
    require_callable(argument, function)
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # built-ins have none
        return
    for form in forms:
        try:
            signature.bind(*form.split())
        except TypeError:
            continue
        return
    calls = " or ".join(f"{argument}({form})" for form in forms)
    raise TypeError(
        f"{argument} is called as {calls}, but it takes ({', '.join(signature.parameters)}). "
        f"{remedy}"
    )


def as_instance(argument: str, value: T | None, kind: type[T]) -> T:
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"{argument} must be a gradparity.{kind.__name__}(...); got {type(value).__name__}."
        )
    return kind() if value is None else value


def as_precision(precision: Precision | torch.dtype | None) -> Precision:
    if isinstance(precision, torch.dtype):
        return Precision(None if precision.itemsize == 1 else precision, precision)
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(
            "precision must be a dtype, such as torch.bfloat16, or a gradparity.Precision(...); "
            f"got {precision!r}."
        )
    return precision or Precision()


def as_probes(probes: Iterable[str] | str) -> tuple[str, ...]:
    kinds = (probes,) if isinstance(probes, str) else tuple(probes)
    for kind in kinds:
        if kind not in PROBES:
            raise ValueError(f"Unknown probe {kind!r}. Choose from {', '.join(map(repr, PROBES))}.")
    return kinds
