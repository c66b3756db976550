"""The `restart` stage: ranks that start again must go on from where the old ones stopped."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradparity._diagnosis.diagnose import diagnose
from gradparity._diagnosis.failure import Evidence
from gradparity._findings import Finding
from gradparity._mesh import Context, Layout, call_with_context
from gradparity._parity.batches import Feed
from gradparity._parity.recipe import Optimization
from gradparity._parity.scorecard import Mismatch, Scorecard
from gradparity._randomness import derive_seed, seed_all
from gradparity._shards.assemble import Gathered
from gradparity._shards.digests import digest
from gradparity._tolerance.compare import Verdict, compare
from gradparity._tolerance.distance import fingerprint, gap
from gradparity._tolerance.noise import Tensors
from gradparity._tolerance.values import exactly

_LOST = {"data": "the position in the data", "optimizer_state": "the optimizer's state"}
# Replicas may drift by rounding, but shards have nothing in common.
_COMPARED_ELEMENTS, _LARGEST_DRIFT = 64, 0.5


def weights_digest(weights: Tensors, names: Collection[str]) -> str:
    return digest(*(weights[name] for name in names if name in weights))


def check_restart(
    card: Scorecard,
    step: int,
    before: Gathered,
    after: Gathered,
    layout: Layout,
    weights: Collection[str],
    earlier: Mapping[int, str],
    trained: Collection[str],
) -> None:
    """`earlier` has the `weights_digest` of `trained` from before each update so far."""
    expected = {name: tensor for name, tensor in before.tensors().items() if name in after}

    def as_on_some_rank(tensors: Iterable[tuple[str, Tensor]]) -> list[Verdict]:
        """The ranks' buffers may differ, and a checkpoint keeps one rank's."""
        return [
            min(
                (exactly({name: old.tensor}, [(name, new)])[0] for old in before[name].replicas),
                key=lambda verdict: verdict.error,
            )
            for name, new in tensors
        ]

    results = [
        result if len(before[result.name].replicas) == 1 else replace(result, unequal_replicas=())
        for result in compare(after, expected, as_on_some_rank)
    ]
    card.score("restart", step, [replace(result, replicas=1) for result in results])
    if not (failed := [result for result in results if not result.passed]):
        return
    present = weights_digest(after.tensors(), trained)
    same = [update for update, known in earlier.items() if known == present and update < step]
    findings = diagnose("restart", step, failed, after, expected, Evidence(layout))
    raise Mismatch([_explained(f, f.name in weights, same[-1] if same else None) for f in findings])


def _explained(finding: Finding, is_weight: bool, same_as: int | None) -> Finding:
    if finding.cause in ("replicas_differ", "precision", "permuted", "non_finite"):
        return replace(finding, detail=f"after the restart, {finding.detail}")
    if not is_weight:
        detail = "this buffer was not restored"
    elif same_as is None:
        detail = "this weight was not restored" + (f" ({finding.detail})" if finding.detail else "")
    elif same_as == 0:
        detail = "the weights are the initial ones, so none was restored"
    else:
        detail = (
            f"the weights are those from before update {same_as}, not {finding.step}. If that is "
            f"the last checkpoint, pass Restart(after={same_as})"
        )
    return replace(finding, cause="not_restored", factor=None, detail=detail)


def after_restart(findings: Sequence[Finding]) -> list[Finding]:
    """Says what a failure in a later stage means, given that all was well before the restart."""

    def explained(finding: Finding) -> Finding:
        lost = _LOST.get(finding.stage) or _LOST.get(finding.cause)
        if lost is None and finding.stage == "update" and "lr is" in finding.detail:
            lost = "the schedule"
        if lost is None or finding.detail.startswith("an update has"):
            return finding
        return replace(finding, detail=f"{lost} was lost in the restart: {finding.detail}")

    return list(map(explained, findings))


# The checkpoint of `check_parity`, whose loop is ours.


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
