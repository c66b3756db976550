"""How an update starts: the `setup` stage, and the `after_step` stage of the update before."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from gradparity._diagnosis.failure import Evidence
from gradparity._errors import CannotCheck
from gradparity._findings import Finding
from gradparity._parity.scorecard import Mismatch
from gradparity._parity.setup_stage import parameter_differences
from gradparity._shards.assemble import Gathered
from gradparity._tolerance.compare import compare
from gradparity._tolerance.noise import Replays
from gradparity._tolerance.values import exactly
from gradparity._training.backward_stage import check_values
from gradparity._training.events import (
    BeforeUpdate,
    OwnBackward,
)
from gradparity._training.models import whole
from gradparity._training.state import (
    ProgramCheck,
    RankState,
    mismatch,
    names_in,
)
from gradparity._wording import some


def readable(gathered: Gathered) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, full in gathered.items():
        if full.problem:
            raise CannotCheck(_NOT_WHOLE.format(f"{name} cannot be put together: {full.problem}"))
        if full.replicas:
            tensors[name] = full.replicas[0].tensor
    return tensors


_NOT_WHOLE = (
    "{}. That is so in a pipeline, with DeepSpeed's flat partitions, and with shards that are "
    "plain tensors. Use check_parity, with gradparity.pipelined, Setup(read_params=..., "
    "read_grads=...) or Setup(layouts=...)."
)


def require_same_models(events: Sequence[BeforeUpdate], own: OwnBackward, state: RankState) -> None:
    trained = {key for event in events for key in event.trained}
    everywhere = [own.known, *(event.namings for event in events)]
    for key in (*trained, *own.trained):
        if not all(key in known for known in everywhere):
            names = some(sorted(str(name) for name in key.parameters), 2)
            reason = f"it trains a set of parameters ({names}) that not every process has"
            raise CannotCheck(_NOT_WHOLE.format(reason))
    if own.misfits:
        reason = f"the ranks hold {some(own.misfits, 2)} in another shape than one process does"
        raise CannotCheck(_NOT_WHOLE.format(reason))


def check_setup(
    check: ProgramCheck,
    events: Sequence[BeforeUpdate],
    own: OwnBackward,
    known: RankState,
    at_start: RankState,
) -> None:
    """The replicas' first weights, with each other; and what is tied, frozen and trained."""
    step, found = events[0].step, dict[str, Finding]()
    for rank, event in enumerate(events):
        for name, cause, detail in parameter_differences(own.facts, event.facts):
            ranks = (*found[name].ranks, rank) if name in found else (rank,)
            found[name] = mismatch(
                "setup", step, name, dict.fromkeys(ranks), cause, detail
            ).findings[0]
    if found:
        raise Mismatch(list(found.values()))
    new = [n for n in names_in(e.at_start for e in events) if n not in known and n in own.facts]
    if new and not (step and not any(known.by_rank)):  # A restart has a stage of its own.
        actual = at_start.gathered(new)
        first = actual.tensors()
        results = compare(actual, first, partial(exactly, first))
        check.card.conclude("setup", step, results, actual, first, Evidence(at_start.layout))
        check.card.score("setup", step, results)


def check_after_step(check: ProgramCheck, step: int, own: OwnBackward, state: RankState) -> None:
    """What the program did to weights and buffers between two updates, as for a moving average."""
    expected = {name: value for name, value in whole(own.at_start).items() if name in state}
    replays = Replays(lambda perturbation: expected)
    actual = state.gathered(expected)
    check_values(check, "after_step", step, actual, expected, replays, len(state.by_rank))
