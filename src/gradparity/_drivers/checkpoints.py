"""The checkpoint of `check_parity`, whose loop is ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradparity._batches.batches import Feed
from gradparity._mesh import Context, Layout, call_with_context
from gradparity._randomness import derive_seed, seed_all
from gradparity._reference.recipe import Optimization
from gradparity._tolerance.distance import fingerprint, gap

# Replicas may drift by rounding, but shards have nothing in common.
_COMPARED_ELEMENTS = 64
_LARGEST_DRIFT = 0.5


@dataclass(frozen=True)
class Resumption:
    """The part of a check that comes after its restart."""

    after: int
    layout: Layout
    feed: Feed
    save: Checkpointing
    load: Checkpointing


@dataclass(frozen=True)
class Checkpointing:
    """Saving or loading, as each rank does it."""

    function: Callable[..., Any]
    folder: Path
    restarted: bool

    def run(self, model: nn.Module, optimization: Optimization, ctx: Context) -> None:
        schedulers = list(optimization.schedulers)
        ctx = replace(
            ctx,
            optimizer=optimization.as_given,
            scheduler=schedulers if len(schedulers) > 1 else next(iter(schedulers), None),
            folder=self.folder,
            restarted=self.restarted,
        )
        call_with_context(self.function, model, ctx)


def save_checkpoint(model: nn.Module, ctx: Context) -> None:
    import torch.distributed.checkpoint as dcp  # A second to import, so only if it is used.

    state = _state_of(model, ctx)
    _require_labelled_shards(model, state["model"])
    dcp.save(state, checkpoint_id=ctx.folder / "checkpoint")  # type: ignore[attr-defined]
    if dist.get_rank() == 0:
        torch.save([each.state_dict() for each in _schedulers(ctx)], ctx.folder / "schedulers.pt")


def _require_labelled_shards(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """The checkpoint takes plain tensors of one name for replicas, and saves only one of them."""
    buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
    own = {
        name: fingerprint(value)[:_COMPARED_ELEMENTS]
        for name, value in weights.items()
        if type(value) is torch.Tensor and value.numel() and name.rpartition(".")[2] not in buffers
    }
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, own)
    for name in own:
        first, *others = (held[name] for held in by_rank if name in held)
        if any(gap({name: other}, {name: first}) > _LARGEST_DRIFT for other in others):
            raise ValueError(
                f"The ranks hold different parts of {name} as plain tensors, of which "
                "torch.distributed.checkpoint would save only one. Pass your own checkpoint as "
                "Restart(save=..., load=...)."
            )


def load_checkpoint(model: nn.Module, ctx: Context) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
    from torch.distributed.checkpoint.state_dict import set_state_dict

    state = _state_of(model, ctx)
    # A parameter that never had a gradient has no state. Whatever else is missing, the check sees.
    planner = DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=ctx.folder / "checkpoint", planner=planner)  # type: ignore[attr-defined]
    set_state_dict(
        model, ctx.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    saved = torch.load(ctx.folder / "schedulers.pt", weights_only=False)
    for scheduler, own in zip(_schedulers(ctx), saved, strict=True):
        scheduler.load_state_dict(own)
    # The new ranks may be more than the old, so they get new numbers and not the old ones' next.
    seed_all(derive_seed(torch.initial_seed(), "restart"), ctx.device)


def _state_of(model: nn.Module, ctx: Context) -> dict[str, Any]:
    from torch.distributed.checkpoint.state_dict import get_state_dict

    return dict(zip(("model", "optimizer"), get_state_dict(model, ctx.optimizer), strict=True))


def _schedulers(ctx: Context) -> list[Any]:
    return ctx.scheduler if isinstance(ctx.scheduler, list) else list(filter(None, [ctx.scheduler]))
