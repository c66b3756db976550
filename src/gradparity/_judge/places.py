"""Finds where in a tensor its error lies: in some ranks' shards, or in some rows or columns."""

import math
from collections.abc import Sequence

from torch import Tensor

from gradparity._judge.assemble import Held, take
from gradparity._judge.distance import Lines, lines, measure
from gradparity._judge.verdict import FEW_ELEMENTS, Verdict
from gradparity._shards.snapshot import Piece
from gradparity._wording import name_ranks, runs_of

Place = tuple[str, tuple[int, ...]]
"""A description, and the ranks that hold the place if it is theirs alone."""


def locate(got: Tensor, want: Tensor, pieces: Sequence[Held], verdict: Verdict) -> Place | None:
    in_lines = _in_lines(got, want, verdict)
    ranks = _in_shards(got, want, pieces, verdict)
    if not ranks:
        return (f"only {in_lines} wrong", ()) if in_lines else None
    shard = f"the shard of {name_ranks(ranks)}"
    return f"only {in_lines} wrong, in {shard}" if in_lines else f"only {shard} is wrong", ranks


def shard_factors(got: Tensor, want: Tensor, pieces: Sequence[Held]) -> str:
    """Says so if each shard is off by a factor of its own."""
    factors = {}
    for piece, ranks in _shards(pieces):
        distance = measure(take(got, piece), take(want, piece))
        if not distance.is_factor(100) or take(want, piece).numel() < FEW_ELEMENTS:
            return ""
        factors[ranks[0]] = f"{1 + distance.offset:.4g}"
    if len(set(factors.values())) < 2:
        return ""
    listed = ", ".join(f"{factor} on rank {rank}" for rank, factor in list(factors.items())[:4])
    return f"each shard has a factor of its own ({listed}), as if each rank used its own norm"


def _shards(pieces: Sequence[Held]) -> list[tuple[Piece, list[int]]]:
    shards: dict[object, tuple[Piece, list[int]]] = {}
    for rank, piece in pieces:
        if piece.data is not None and piece.data.numel():
            shards.setdefault((piece.box, piece.span), (piece, []))[1].append(rank)
    return list(shards.values())


def _in_shards(
    got: Tensor, want: Tensor, pieces: Sequence[Held], verdict: Verdict
) -> tuple[int, ...]:
    total = measure(got, want).error
    wrong: list[int] = []
    some_right = False
    for piece, ranks in _shards(pieces):
        distance = measure(take(got, piece), take(want, piece))
        if distance.error <= min(verdict.allowed, total / 3):
            some_right |= distance.size > verdict.allowed
        else:
            wrong += ranks
    return tuple(sorted(wrong)) if some_right else ()


def _in_lines(got: Tensor, want: Tensor, verdict: Verdict) -> str:
    rows, columns = lines(got, want)
    if want.dim() < 2:
        wrong = _wrong_lines(rows, verdict)
        # Scattered elements of a vector are a place only if they are few.
        together = bool(wrong) and wrong[-1] - wrong[0] < len(wrong)
        return _named("element", wrong if together or 8 * len(wrong) <= len(rows.sizes) else [])
    return _named("row", _wrong_lines(rows, verdict)) or _named(
        "column", _wrong_lines(columns, verdict)
    )


def _wrong_lines(found: Lines, verdict: Verdict) -> list[int]:
    """The lines that hold the error, if they are at most half of those in use."""
    wrong = found.relative() > verdict.allowed_line
    rest, total = math.sqrt(found.errors[~wrong].sum()), math.sqrt(found.errors.sum())
    in_use = int((wrong | (found.sizes > 0)).sum())
    if rest > min(verdict.allowed, total / 1.5) or 2 * int(wrong.sum()) > in_use:
        return []
    indices: list[int] = wrong.nonzero().flatten().tolist()
    return indices


def _named(kind: str, indices: Sequence[int]) -> str:
    if not indices:
        return ""
    return f"{kind} {indices[0]} is" if len(indices) == 1 else f"{kind}s {runs_of(indices)} are"
