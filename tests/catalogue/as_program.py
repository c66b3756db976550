"""Writes the arguments of `check_parity` out as the programs that a user would have written."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import gradparity as gp
from gradparity._batches.batches import fresh_copy
from gradparity._batches.inputs import read_inputs
from gradparity._check import as_precision
from gradparity._mesh import call_with_context, make_layout
from gradparity._options import as_setup
from gradparity._randomness import derive_seed, seed_all
from gradparity._reference.compat import without_sync
from gradparity._reference.recipe import as_optimization, compute_loss, make_optimization

_OPTIONS = ("seed", "env", "waive", "replicated_buffers")


def check_as_program(**arguments):
    """The ranks run the wrapper, and the reference is the plain loop on the joined batches."""
    options = arguments.get("options", gp.Options())
    layout = make_layout(arguments.get("world_size"), arguments.get("mesh"), options.data_axes)
    reference = arguments.get("reference", gp.Reference())
    with torch.random.fork_rng([]):
        torch.manual_seed(derive_seed(options.seed, "inputs"))
        accumulate = arguments.get("accumulate", 1)
        steps = arguments.get("steps", 3)
        feed = read_inputs(arguments["inputs"], steps, layout.dp_size, accumulate, None)

    def on_ranks(ctx):
        dist.init_process_group("nccl" if ctx.device.type == "cuda" else "gloo")
        is_split = ctx.world_size > 1
        shape = [size if is_split else 1 for size in layout.axes.values()]
        mesh = init_device_mesh(ctx.device.type, tuple(shape), mesh_dim_names=tuple(layout.axes))
        dp_size = layout.dp_size if is_split else 1
        ctx = replace(ctx, mesh=mesh, dp_rank=layout.dp_rank(ctx.rank), dp_size=dp_size)
        batches = [step.by_rank[ctx.dp_rank].micro for step in feed.steps] if is_split else joined
        _train(ctx, arguments, arguments["dist_wrapper"], batches)

    joined = [step.joins[0].across or [step.joins[0].whole] for step in feed.steps]
    wrapper = reference.wrapper or (lambda model: model)
    plain = partial(_train, arguments=arguments, wrapper=wrapper, batches=joined)
    return gp.check_training(
        on_ranks,
        # Only a wrapper can give a program's reference a working copy in low precision.
        against=None if reference.param_dtype else plain,
        world_size=layout.world_size,
        device=arguments.get("device", "auto"),
        precision=as_precision(arguments.get("precision")),
        options=gp.Options(**{name: getattr(options, name) for name in _OPTIONS}),
    )


def _train(ctx, arguments, wrapper, batches):
    options = arguments.get("options", gp.Options())
    seed_all(options.seed + ctx.rank * (options.init == "per_rank"), ctx.device)
    inner = arguments["ref_builder"]()
    if not any(param.is_meta for param in inner.parameters()):
        inner.to(ctx.device)
    seed_all(derive_seed(options.seed, "run", ctx.dp_rank), ctx.device)
    setup = as_setup(call_with_context(wrapper, inner, ctx), inner)
    model = setup.model
    if hasattr(setup.optimizer, "param_groups") or isinstance(setup.optimizer, tuple | list):
        optimization = as_optimization(setup.optimizer, "Setup(optimizer=...)")
    else:
        optimization = make_optimization(setup.optimizer or arguments["optim"], model, inner)
    optimizer = optimization.as_given
    ctx = replace(ctx, optimizer=optimizer, scheduler=optimization.scheduler_as_given)
    for step, micro_batches in enumerate(batches):
        ctx = replace(ctx, step=step)
        _backward(setup, arguments, fresh_copy(micro_batches, ctx.device), options)
        if hook := setup.after_backward or arguments.get("after_backward"):
            call_with_context(hook, model, ctx)
        writes = optimization.gradient_writes()
        if setup.step is None:
            optimization.step()
        else:
            setup.step(model, optimizer)
        optimization.schedule()
        if hook := setup.after_step or arguments.get("after_step"):
            call_with_context(hook, model, ctx)
        optimization.clear_grads(model.parameters(), options.set_to_none, writes)


def _backward(setup, arguments, micro_batches, options):
    model = setup.model
    if setup.forward_backward is not None:
        setup.forward_backward(model, _concatenated(micro_batches))
        return
    for number, batch in enumerate(micro_batches, 1):
        syncs = number == len(micro_batches) or options.sync_each_micro_batch
        with nullcontext() if syncs else without_sync(model):
            loss = compute_loss(setup.loss_fn or arguments.get("loss_fn"), model, batch)
            (setup.backward or torch.Tensor.backward)(loss / len(micro_batches))


def _concatenated(batches):
    return torch.utils._pytree.tree_map(lambda *parts: torch.cat(parts), *batches)
