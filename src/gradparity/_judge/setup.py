"""Judges how the ranks start: which tensors exist, their values, ties and training flags."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from gradparity._findings import Finding
from gradparity._judge.assemble import Whole
from gradparity._shards.snapshot import ParamFacts, SetupFacts
from gradparity._wording import name_dtype


@dataclass(frozen=True)
class Expected:
    """The reference's side. `params` has every name of each parameter."""

    params: Mapping[str, ParamFacts]
    dtypes: Mapping[str, torch.dtype]
    """Of each parameter, under its first name, and of each buffer."""
    storage: torch.dtype | None = None
    """A dtype in which the ranks were declared to keep their weights."""


def structure_findings(
    expected: Expected, facts: Sequence[SetupFacts], got: Mapping[str, Whole]
) -> dict[str, Finding]:
    """At most one finding for each tensor, for what differs other than its values."""
    found: dict[str, Finding] = {}
    everyone = tuple(range(len(facts)))

    def add(name: str, ranks: Sequence[int], cause: str, detail: str) -> None:
        known = found.get(name)
        if known is None or known.cause == cause:
            ranks = tuple(sorted({*ranks, *(known.ranks if known else ())}))
            found[name] = Finding("setup", 0, name, ranks, math.inf, 0.0, cause, None, detail)

    for rank, setup in enumerate(facts):
        for name, cause, detail in _differences(expected, setup):
            add(name, [rank], cause, detail)
    for name, dtype in expected.dtypes.items():
        if name not in got:
            add(name, everyone, "missing", "no rank has it; if it was renamed, give Setup(rename=)")
            continue
        for rank, piece in got[name].pieces:
            stored = dtype if piece.data is None else piece.data.dtype
            if stored != expected.storage and _is_coarser(stored, dtype):
                sides = f"{name_dtype(stored)} on the ranks and {name_dtype(dtype)}"
                add(name, [rank], "precision", f"it is stored in {sides} in the reference")
    for name in got:
        if name not in expected.dtypes:
            add(name, got[name].ranks, "unexpected", "the reference has no tensor of this name")
    return found


def _is_coarser(dtype: torch.dtype, than: torch.dtype) -> bool:
    both_float = dtype.is_floating_point and than.is_floating_point
    return both_float and torch.finfo(dtype).eps > torch.finfo(than).eps


def _differences(expected: Expected, setup: SetupFacts) -> Iterator[tuple[str, str, str]]:
    # Behind these seams the optimizer may rightly hold master copies. The update stage judges it.
    sees_optimizer = not setup.overrides & {"step", "read_params"}
    holders: dict[str, str] = {}
    for alias, have in setup.params.items():
        want = expected.params.get(alias)
        if want is None:
            continue
        name, partner = want.first_name, expected.params.get(have.first_name)
        if (holder := holders.setdefault(name, have.first_name)) != have.first_name:
            yield name, "untied", f"{holder} and {alias} are one parameter in the reference only"
        elif partner is not None and partner.first_name != name:
            yield name, "untied", f"{have.first_name} and {alias} are tied on the ranks only"
        elif have.requires_grad != want.requires_grad:
            side = "in the reference" if have.requires_grad else "on the ranks"
            yield name, "requires_grad", f"it is frozen {side} only"
        elif sees_optimizer and want.requires_grad and want.in_optimizer > have.in_optimizer:
            yield name, "not_in_optimizer", "the ranks' optimizer does not hold this parameter"
