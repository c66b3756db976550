"""The one call."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from gradparity._api.arguments import as_instance, as_precision, as_probes, check_recipe
from gradparity._api.devices import resolve_device
from gradparity._api.inputs import read_inputs
from gradparity._base.errors import HealthCheckError, ParityError, WorkerError
from gradparity._base.listeners import announce
from gradparity._base.mesh import make_layout, require_count
from gradparity._base.options import Options, Precision, Reference
from gradparity._launch import conduct, default_world_size
from gradparity._launch.contract import Job, Launcher
from gradparity._probes.monitor import CollectiveMonitor
from gradparity._referee.match import Plan
from gradparity._referee.referee import Referee
from gradparity._report.report import Report
from gradparity._train.feed import Feed
from gradparity._train.isolation import Isolation, keeping_environment
from gradparity._train.randomness import derive_seed, seed_all
from gradparity._train.step import Recipe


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
        options: What is rarely touched.

    Raises:
        ParityError: The set-up does not train like the plain model.
        WorkerError: A rank raised, died or hung.
        HealthCheckError: The check would prove nothing.
    """
    __tracebackhide__ = True
    recipe = Recipe(ref_builder, dist_wrapper, optim, loss_fn, after_backward, after_step)
    check_recipe(recipe)
    require_count("steps", steps)
    require_count("accumulate", accumulate)
    options = as_instance("options", options, Options)
    reference = as_instance("reference", reference, Reference)
    precision, probes = as_precision(precision), as_probes(probes)
    if world_size is None and mesh is None:
        world_size = default_world_size()
    layout = make_layout(world_size, mesh, options.data_axes)
    kind = resolve_device(device)
    with keeping_environment():
        with Isolation(torch.device(kind))():
            seed_all(derive_seed(options.seed, "inputs"), torch.device(kind))
            feed = read_inputs(inputs, steps, layout.dp_size, accumulate, options.split)
        _require_joinable(feed, reference)
        plan = Plan(layout, feed, accumulate, reference, precision, probes, options)
        monitor = CollectiveMonitor()
        job = Job(layout, kind, options, recipe.arguments(), monitor, notes_warnings=True)
        report = _conduct(plan, recipe, job)
    announce(report)
    if not report.passed:
        raise ParityError(report)
    return report


def _conduct(plan: Plan, recipe: Recipe, job: Job) -> Report:
    __tracebackhide__ = True

    def work(launcher: Launcher) -> Report:
        __tracebackhide__ = True
        device = f"cuda:{torch.cuda.current_device()}" if job.device == "cuda" else "cpu"
        return Referee(plan, recipe, torch.device(device), launcher).run()

    try:
        return conduct(job, work)
    except (HealthCheckError, WorkerError) as error:
        # These say all there is to say. Our own frames would only bury the user's line.
        raise error.with_traceback(None) from None


def _require_joinable(feed: Feed, reference: Reference) -> None:
    if reference.batch == "global" and any(step.joined is None for step in feed.steps):
        raise ValueError(
            'Reference(batch="global") needs the joined batch, but the ranks\' batches do not line '
            "up along dim 0. Pad them to one shape, or pass inputs as global batches."
        )
