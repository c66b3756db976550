"""The `data` stage: the rows that a program gives its models on the two sides.

[Note: Data]
Equal gradients prove equal data, however the rows were cut, padded or shared. So rows that differ
decide nothing if one process gets the ranks' gradients all the same.

Many programs draw their rows by rank, so that one process never has the same ones. If that is so
from the first update on, the reference's models are handed the inputs of the ranks'.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gradparity._checker.plan import Check
from gradparity._checker.rows import Rows, read_rows, rows_of
from gradparity._checker.scorecard import Mismatch, mismatch
from gradparity._events import BackwardDone, Call
from gradparity._findings import Comparison
from gradparity._reference.found import OwnUpdate


@dataclass(frozen=True)
class Data:
    is_same: bool
    """Whether the reference's program has read the ranks' rows by itself."""
    fault: Mismatch | None = None


def check_data(check: Check, events: Sequence[BackwardDone], own: OwnUpdate) -> Data:
    step = events[0].step
    history = check.history
    handed = [each for each in own.calls if each.is_handed]
    if handed and not history.had_same_rows:
        history.hands_over = True
    is_handed = any(_is_data(each.call) for each in handed)
    own_calls = [each.as_read for each in own.calls if _is_data(each.call)]
    rows = read_rows([_data_of(event) for event in events], own_calls)
    if rows is not None:
        _remember(check, events, rows)
    if rows is not None and not rows.agree and (fault := _fault(check, step, rows)):
        return Data(is_same=False, fault=fault)
    is_same = not is_handed and (rows is None or rows.agree)
    if not is_same:
        history.hands_over = True
        check.card.exempt("handed_over", "data", step, ["rows"], evidence=is_handed)
        check.card.caveat(
            "unseen_data",
            "One process draws other rows than the ranks. Rows that no rank reads, or that the "
            "ranks prepare wrongly, went unchecked.",
        )
    return Data(is_same)


def check_rows_after_restart(
    check: Check, killed: Sequence[BackwardDone], events: Sequence[BackwardDone]
) -> None:
    """Where the reference has rows of its own, only the ranks' past can show a lost position."""
    calls = [_data_of(event) for event in events]
    if list(map(rows_of, calls)) == [rows_of(_data_of(event)) for event in killed]:
        return
    rows = read_rows(calls, calls[0])
    if rows is not None and (earlier := check.history.first_to_have(rows)) is not None:
        detail = f"the ranks read rows of update {earlier} again"
        raise mismatch("data", events[0].step, "rows", range(len(events)), "other_data", detail)
    check.card.caveat(
        "repeated_randomness",
        "After the restart the ranks drew other rows than they would have, so the state of what "
        "draws them was not restored.",
    )


def _is_data(call: Call) -> bool:
    """A dry run or an evaluation trains on nothing."""
    return bool(call.output_grads) or not call.is_model


def _data_of(event: BackwardDone) -> list[Call]:
    return list(filter(_is_data, event.calls or ()))


def _remember(check: Check, events: Iterable[BackwardDone], rows: Rows) -> None:
    step = next(iter(events)).step
    earlier = check.history.add(step, rows)
    if earlier is not None and any(event.repeats_order for event in events):
        check.card.caveat(
            "repeated_data",
            "An epoch has the order of the one before, though its DistributedSampler shuffles. "
            "Call sampler.set_epoch(epoch) before each.",
        )
    if rows.agree:
        check.history.had_same_rows = True
        check.card.comparisons.append(Comparison("data", step, "rows", 0.0, 0.0, ""))


def _fault(check: Check, step: int, rows: Rows) -> Mismatch | None:
    """`None` if the ranks may merely have drawn another batch of the right size."""
    history = check.history

    def fault(cause: str, detail: str) -> Mismatch:
        return mismatch("data", step, "rows", range(len(rows.by_rank)), cause, detail)

    if detail := rows.duplication():
        return fault("duplicated_data", detail)
    if detail := rows.other_size():
        return fault("other_data", detail)
    if history.had_same_rows and not history.hands_over:
        detail = rows.difference()
        if (earlier := history.first_with(rows)) not in (None, step):
            detail += f", and have those of update {earlier} again"
        return fault("other_data", detail)
    if detail := history.rereading():
        return fault("duplicated_data", detail)
    return None
