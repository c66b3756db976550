"""The checkpoint of `check_parity`, whose loop is ours."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gradparity._batches.batches import Feed
from gradparity._mesh import Context, Layout, call_with_context
from gradparity._options import Setup
from gradparity._randomness import derive_seed, seed_all
from gradparity._reference.recipe import Optimization
from gradparity._shards.compat import is_dtensor, is_plain
from gradparity._shards.names import Names
from gradparity._shards.reader import ModelReader
from gradparity._tolerance.distance import fingerprint, gap
from gradparity._tolerance.optimizers import unwrapped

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
        ctx = replace(
            ctx,
            optimizer=optimization.as_given,
            scheduler=optimization.scheduler_as_given,
            folder=self.folder,
            restarted=self.restarted,
        )
        call_with_context(self.function, model, ctx)


def save_checkpoint(model: nn.Module, ctx: Context, reshards: bool) -> None:
    """The default `Restart(save=...)`. `reshards` says that another mesh will load it."""
    import torch.distributed.checkpoint as dcp  # A second to import, so only if it is used.

    state = _shared_state(model, ctx, reshards)
    if reshards:
        _require_labelled_shards(model, state["model"])
    schedulers = [scheduler.state_dict() for scheduler in _listed(ctx.scheduler)]
    local: dict[str, Any] = {"schedulers": schedulers}
    if not reshards:
        # dcp takes what is no DTensor for a replica, and knows no sparse or quantized state.
        local["model"] = {n: v for n, v in state["model"].items() if not _is_labelled(v)}
        local["optimizers"] = [optimizer.state_dict() for optimizer in _optimizers(ctx)]
        state["model"] = {n: v for n, v in state["model"].items() if n not in local["model"]}
    dcp.save(state, checkpoint_id=ctx.folder / "checkpoint")  # type: ignore[attr-defined]
    torch.save(local, ctx.folder / f"{ctx.rank}.pt")


def _is_labelled(value: Any) -> bool:
    return is_dtensor(value) and is_plain(value)


def _require_labelled_shards(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Raises if the ranks hold different parts of a weight as plain tensors.

    The checkpoint takes plain tensors of one name for replicas, and saves only one of them.
    """
    buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
    fingerprints = {
        name: fingerprint(value)[:_COMPARED_ELEMENTS]
        for name, value in weights.items()
        if type(value) is torch.Tensor and value.numel() and name.rpartition(".")[2] not in buffers
    }
    by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, fingerprints)
    for name in fingerprints:
        first, *others = (held[name] for held in by_rank if name in held)
        if any(gap({name: other}, {name: first}) > _LARGEST_DRIFT for other in others):
            raise ValueError(
                f"The ranks hold different parts of {name} as plain tensors, of which "
                "torch.distributed.checkpoint would save only one. Restart on the same mesh, or "
                "pass your own checkpoint as Restart(save=..., load=...)."
            )


def load_checkpoint(model: nn.Module, ctx: Context, reshards: bool) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

    local = torch.load(ctx.folder / f"{0 if reshards else ctx.rank}.pt", weights_only=False)
    state = _shared_state(model, ctx, reshards)
    state["model"] = {n: v for n, v in state["model"].items() if n not in local.get("model", ())}
    folder = ctx.folder / "checkpoint"
    # Whatever is missing, the check sees.
    planner = DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=folder, planner=planner)  # type: ignore[attr-defined]
    state_dict.set_model_state_dict(model, state["model"] | local.get("model", {}))
    optimizers = _optimizers(ctx)
    if reshards:
        state_dict.set_optimizer_state_dict(model, optimizers, state["optimizer"], options=_flat())
        saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
        _drop_made_up_state(model, optimizers, saved)
    for optimizer, entries in zip(optimizers, local.get("optimizers", ()), strict=False):
        optimizer.load_state_dict(entries)
    for given, inner in zip(_listed(ctx.optimizer), optimizers, strict=True):
        # ZeRO copies its settings to the optimizer inside it before each step.
        for outer_group, group in zip(given.param_groups, inner.param_groups, strict=False):
            outer_group.update({key: value for key, value in group.items() if key != "params"})
    for scheduler, entries in zip(_listed(ctx.scheduler), local["schedulers"], strict=True):
        scheduler.load_state_dict(entries)
    # The new ranks may be more than the old, so they get new numbers and not the old ones' next.
    seed_all(derive_seed(torch.initial_seed(), "restart"), ctx.device)


def _shared_state(model: nn.Module, ctx: Context, reshards: bool) -> dict[str, Any]:
    from torch.distributed.checkpoint import state_dict

    state: dict[str, Any] = {"model": state_dict.get_model_state_dict(model)}
    if reshards:
        optimizers = _optimizers(ctx)
        state["optimizer"] = state_dict.get_optimizer_state_dict(model, optimizers, options=_flat())
    return state


def _flat() -> Any:
    """Options that key the state by parameter, since stages and ZeRO's ranks have other groups."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions

    return StateDictOptions(flatten_optimizer_state_dict=True)


def _drop_made_up_state(
    model: nn.Module, optimizers: Sequence[Any], saved: Collection[str]
) -> None:
    """Drops the state of parameters for which none was saved.

    torch makes state by one step on zeros, also for a parameter that never had a gradient.
    """
    prefix = "optimizer.state."
    stepped = {
        key.removeprefix(prefix).rpartition(".")[0] for key in saved if key.startswith(prefix)
    }
    slots = ModelReader(Setup(model), Names()).slots()
    kept = {id(slot.trained) for name, slot in slots.items() if name in stepped}
    for optimizer in optimizers:
        for slot in slots.values():
            if id(slot.trained) not in kept:
                optimizer.state.pop(slot.trained, None)


def _optimizers(ctx: Context) -> list[Any]:
    return [unwrapped(optimizer) for optimizer in _listed(ctx.optimizer)]


def _listed(given: Any) -> list[Any]:
    if isinstance(given, list):
        return given
    return [given] if given else []
