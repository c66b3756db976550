"""The `data` stage: the samples that the ranks read, and the rows that their models get.

[Note: Data]
Most programs give one process other rows than the ranks, so the reference is handed the ranks'
samples and draws. The pass is clean if its own code then makes the inputs of the ranks' models.
Whether the ranks read the right samples is judged by their indices, which no augmentation can hide.
Each sampler's order is known for the whole epoch, so such a fault shows at the first update.

Equal gradients prove equal data, however the rows were cut, padded or shared. So rows that differ
decide nothing if one process gets the ranks' gradients all the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradparity._checker.plan import Check
from gradparity._checker.rows import ComparedRows, read_rows, rows_of
from gradparity._checker.scorecard import Mismatch, mismatch
from gradparity._events import BackwardDone, Call, UpdateDone
from gradparity._findings import Comparison
from gradparity._reference.following import OtherWidth, Width, data_ranks, inputs_digest
from gradparity._reference.found import FoundReference, OwnUpdate
from gradparity._sources import Epoch, Handed, distinct_epochs
from gradparity._wording import counted, name_ranks

# Ranks that each use all of one batch have twice its elements or more. Padding adds less.
_USED_TWICE = 1.5


@dataclass(frozen=True)
class Data:
    is_same: bool
    """Whether the reference's own code has made the inputs of the ranks' models."""
    is_partial: bool = False
    """Whether it has only as many rows as one rank."""
    fault: Mismatch | None = None


def check_data(check: Check, events: Sequence[BackwardDone], own: OwnUpdate) -> Data:
    step = events[0].step
    card = check.card
    history = check.history
    handed = own.handed
    own_calls = [each.as_read for each in own.calls if _is_data(each.call)]
    rows = read_rows([_data_of(event) for event in events], own_calls)
    is_partial = rows is not None and not rows.agree and rows.is_one_ranks_share()
    _require_distinct_inputs(check, events)
    if not step and rows is not None:
        _require_right_width(own, rows, is_partial)
    has_all_samples = _check_samples(check, events, own_calls, handed)

    has_other_inputs = any(each.is_handed and _is_data(each.call) for each in own.calls)
    history.hands_over |= handed.has_changed and not (handed.is_unshown and history.had_same_rows)
    if any(each.is_handed for each in own.calls) and not history.had_same_rows:
        history.hands_over = True
    if rows is not None:
        _remember(check, events, rows, handed)
        fault = _fault(check, step, rows, own, is_partial)
        if fault is not None and not card.is_waived(fault.findings[0]):
            if rows.agree:
                raise fault
            return Data(is_same=False, fault=fault)
        if fault is not None:
            card.fail(fault)
        has_other_inputs |= not rows.agree
    history.hands_over |= has_other_inputs
    history.has_other_inputs |= has_other_inputs
    history.follows_some_ranks |= is_partial
    is_same = not has_other_inputs and not (handed.is_incomplete and history.hands_over)
    is_shown = is_same and has_all_samples and not handed.is_unshown
    _remark(check, step, handed, is_shown, rows if is_partial else None)
    return Data(is_same, is_partial)


def check_rows_after_restart(
    check: Check, killed: Sequence[BackwardDone], events: Sequence[BackwardDone]
) -> None:
    """The reference is given the ranks' rows, so only their own past can show a lost position."""
    calls = [_data_of(event) for event in events]
    before = [_data_of(event) for event in killed]
    if list(map(rows_of, calls)) == list(map(rows_of, before)):
        return
    rows = read_rows(calls, [call for rank_calls in before for call in rank_calls])
    if rows is None or (len(events) != len(killed) and set(rows.together) == set(rows.reference)):
        return
    detail = "" if check.history.hands_over else "the ranks read other rows than they would have"
    if (earlier := check.history.first_to_have(rows)) is not None:
        detail = f"the ranks read rows of update {earlier} again"
    if detail:
        step = events[0].step
        check.card.fail(mismatch("data", step, "rows", range(len(events)), "other_data", detail))
        check.history.start_over()
        return
    check.card.caveat(
        "repeated_randomness",
        "After the restart the ranks drew other rows than they would have, so the state of what "
        "draws them was not restored.",
    )


def adopt_scaled_rate(check: Check, events: Sequence[UpdateDone]) -> None:
    """A reference that was given more rows than it asked for has chosen its rate for the fewer."""
    reference = check.reference
    history = check.history
    if not isinstance(reference, FoundReference) or history.had_same_rate:
        return
    if reference.own.handed.widened is None and not history.follows_some_ranks:
        return
    reference_rates = {
        name: settings.values.get("lr") or 0.0 for name, settings in reference.settings().items()
    }
    rates = [
        (name, settings.values.get("lr"))
        for event in events
        for name, settings in event.optimizer.settings.items()
        if reference_rates.get(name)
    ]
    ratios = [(rate or 0.0) / reference_rates[name] for name, rate in rates]
    if not ratios:
        return
    factors = check.layout.dp_size, math.sqrt(check.layout.dp_size)
    is_scaled = any(all(math.isclose(r, each, rel_tol=1e-6) for r in ratios) for each in factors)
    history.had_same_rate = not is_scaled
    if check.card.exempt(
        "scaled_rate", "update", events[0].step, reference_rates, evidence=is_scaled
    ):
        for name, rate in rates:
            reference.group_of(name)["lr"] = rate
        check.card.caveat(
            "unseen_rate",
            f"The ranks' learning rate is {ratios[0]:.3g} times that of one process, which is "
            "right if it is meant to grow with the batch. To check that too, give each rank its "
            "share of one batch, as with {N/ranks}.",
        )


def _is_data(call: Call) -> bool:
    """A dry run or an evaluation trains on nothing."""
    return bool(call.output_grads) or not call.is_model


def _data_of(event: BackwardDone) -> list[Call]:
    return list(filter(_is_data, event.calls or ()))


def _require_distinct_inputs(check: Check, events: Sequence[BackwardDone]) -> None:
    """Data ranks with the same rows add nothing, and would hide a missing reduction."""
    check.card.caveat(
        "unseen_data",
        "Rank {} has the rows of rank 0, although their gradients are averaged. That is right only "
        "if the model cuts each row between them.",
        sorted(rank for rank in events[0].data_peers if rank and not check.layout.dp_rank(rank)),
    )
    digests = {rank: inputs_digest(events[rank]) for rank in data_ranks(check.layout)}
    found = list(digests.values())
    if twins := [rank for rank, each in digests.items() if each and found.count(each) > 1]:
        detail = f"{name_ranks(twins)} read the same rows, and each does all the work on them"
        check.card.fail(mismatch("data", events[0].step, "rows", twins, "duplicated_data", detail))


def _require_right_width(own: OwnUpdate, rows: ComparedRows, is_partial: bool) -> None:
    """See `Width`."""
    if own.handed.widened and not rows.agree and rows.other_size():
        raise OtherWidth(Width.OWN)
    if is_partial and own.handed.has_spare_draws and own.width is Width.LOADERS:
        raise OtherWidth(Width.DRAWS)


def _check_samples(
    check: Check, events: Sequence[BackwardDone], own_calls: Sequence[Call], handed: Handed
) -> bool:
    """Returns whether the ranks keep to the samples that one process trains on."""
    step = events[0].step
    ranks = data_ranks(check.layout)
    used = _count_elements(call for rank in ranks for call in _data_of(events[rank]))
    cuts_batches = used < _USED_TWICE * _count_elements(own_calls) and not handed.is_incomplete
    keeps_to_them = True
    for reference, everyones in handed.epochs:
        by_rank = {rank: everyones[rank] for rank in ranks if rank in everyones}
        if fault := find_fault(reference, by_rank, cuts_batches):
            check.card.fail(mismatch("data", step, "samples", by_rank, *fault))
        else:
            keeps_to_them &= not leaves_own_samples(reference, by_rank)
    return keeps_to_them


def _count_elements(calls: Iterable[Call]) -> int:
    return sum(tensor.numel() for call in calls for tensor in call.inputs.values())


def _remember(
    check: Check, events: Sequence[BackwardDone], rows: ComparedRows, handed: Handed
) -> None:
    step = events[0].step
    earlier = check.history.add(step, rows, are_the_ranks=bool(handed.repeated))
    if earlier is not None and any(event.repeats_order for event in events):
        check.card.caveat(
            "repeated_data",
            "An epoch has the order of the one before, though its DistributedSampler shuffles. "
            "Call sampler.set_epoch(epoch) before each.",
        )
    if rows.agree:
        check.history.had_same_rows |= not handed.has_changed
        check.card.comparisons.append(Comparison("data", step, "rows", 0.0, 0.0, ""))


def _fault(
    check: Check, step: int, rows: ComparedRows, own: OwnUpdate, is_partial: bool
) -> Mismatch | None:
    """`None` if the ranks may merely have drawn another batch of the right size."""
    history = check.history
    handed = own.handed

    def fault(cause: str, detail: str, ranks: Iterable[int] = ()) -> Mismatch:
        return mismatch("data", step, "rows", ranks or range(len(rows.by_rank)), cause, detail)

    has_left_own_rows = history.had_same_rows and not history.hands_over
    if rows.agree:
        if handed.is_unshown and has_left_own_rows:
            return fault("other_data", "the ranks had the reference's rows, and now read others")
        detail = history.rereading() if handed.repeated else ""
        return fault("duplicated_data", detail) if detail else None
    if detail := replace(
        rows, reference=rows.together if is_partial else rows.reference
    ).duplication():
        return fault("duplicated_data", detail)
    if not is_partial and (detail := rows.other_size()):
        failure = fault("other_data", detail)
        failure.subjects = {("batch size", "")}
        return failure
    if has_left_own_rows and not (own.drew_in_loop and handed.has_batches):
        detail = rows.difference()
        if (earlier := history.first_with(rows)) not in (None, step):
            detail += f", and have those of update {earlier} again"
        return fault("other_data", detail)
    is_all_handed = handed.has_batches and not (handed.is_incomplete or own.drew_in_loop)
    if is_all_handed and not is_partial and (strangers := rows.strangers()):
        detail = "they make other inputs of their samples than one process and the other ranks do"
        return fault("other_data", detail, strangers)
    if not handed.has_batches and (detail := history.rereading()):
        return fault("duplicated_data", detail)
    return None


def _remark(
    check: Check, step: int, handed: Handed, is_shown: bool, partial: ComparedRows | None
) -> None:
    card = check.card
    card.exempt("handed_over", "data", step, ["rows"], evidence=handed.has_changed or not is_shown)
    card.caveat(
        "shared_randomness",
        "Data ranks draw the same numbers at {}, which the rows of one batch would not. Seed them "
        "by rank.",
        handed.shared,
    )
    card.caveat(
        "repeated_randomness",
        "The ranks draw numbers at {} that they have drawn before, and one process does not.",
        handed.repeated,
    )
    if handed.widened:
        card.note(
            f"A rank's batch has {handed.widened[0]} rows, as that of one process has. The "
            f"reference was given the {handed.widened[1]} of all ranks."
        )
    if partial is not None:
        card.caveat(
            "unseen_data",
            f"An update has {counted(len(partial.together), 'row')} on the ranks together, and "
            f"{len(partial.reference)} in the reference, which could not take them all. So the "
            "ranks were held to the mean of what it does with one rank's rows.",
        )
    elif not is_shown:
        card.caveat(
            "unseen_data",
            "One process has other rows than the ranks, and theirs could not be shown to come from "
            "its data. Rows that no rank reads, or that the ranks prepare wrongly, went unchecked.",
        )


class Fault(NamedTuple):
    cause: str
    detail: str


def find_fault(reference: Epoch, by_rank: Mapping[int, Epoch], cuts_batches: bool) -> Fault | None:
    """`by_rank` has the data ranks. `cuts_batches` says that each may use a part of its batches."""
    if reference.order is None or any(epoch.order is None for epoch in by_rank.values()):
        return None
    distinct = distinct_epochs(by_rank)
    is_smaller = all(epoch.batch_size < reference.batch_size for epoch in by_rank.values())
    if len(distinct) < len(by_rank) and (is_smaller or not cuts_batches):
        batches = [epoch.first_batch for epoch in by_rank.values()]
        twins = [rank for rank, epoch in by_rank.items() if batches.count(epoch.first_batch) > 1]
        return Fault("duplicated_data", f"{name_ranks(twins)} read the same samples")
    is_shared_out = all(epoch.is_shared_out(len(distinct)) for epoch in distinct.values())
    if len(distinct) > 1 and is_shared_out and (detail := _other_data_sets(reference, distinct)):
        return Fault("other_data", detail)
    if len({epoch.data.whole() for epoch in distinct.values()}) > 1:
        return None  # Each rank has a file of its own, and its indices say nothing.
    return _in_the_orders(reference, distinct)


def leaves_own_samples(reference: Epoch, by_rank: Mapping[int, Epoch]) -> bool:
    """Whether the ranks read samples that one process holds out."""
    if not reference.is_whole_order or len(set(reference.order or ())) != reference.data.size:
        return False
    return not set(reference.order or ()).issuperset(
        i for e in by_rank.values() for i in e.order or ()
    )


def _other_data_sets(reference: Epoch, by_rank: Mapping[int, Epoch]) -> str:
    first, *others = (epoch.data for epoch in by_rank.values())
    sharing = f"{name_ranks(by_rank)} share out the indices of"
    if any((data.size, data.members) != (first.size, first.members) for data in others):
        return f"{sharing} data sets that have other samples, as after a split without a seed"
    if len({data.whole() for data in (first, *others) if data.contents is not None}) > 1:
        return f"{sharing} data sets in which one index gives other values on each rank"
    size = first.size or 0
    if (reference.data.size or 0) - size >= _slack(by_rank):
        return f"{sharing} {counted(size, 'sample')}, and one process has {reference.data.size}"
    return ""


def _in_the_orders(reference: Epoch, by_rank: Mapping[int, Epoch]) -> Fault | None:
    assert reference.order is not None
    if len(set(reference.order)) < len(reference.order):
        return None  # It draws with replacement.
    orders = [index for epoch in by_rank.values() for index in epoch.order or ()]
    samples = len(set(orders))
    is_whole = reference.is_whole_order and all(epoch.is_whole_order for epoch in by_rank.values())
    excess = len(orders) - len(reference.order)
    padding = excess if is_whole and 0 < excess < _slack(by_rank) else 0
    # A sampler that draws a few of many samples for each rank rightly meets some twice.
    draws_all = (
        not reference.is_whole_order
        or (reference.data.size or 0) - len(reference.order) < reference.batch_size
    )
    if len(orders) - samples > padding and draws_all:
        return Fault(
            "duplicated_data",
            f"in one epoch the ranks read {len(orders) - samples} of {len(orders)} samples a "
            "second time, and one process reads none twice",
        )
    if is_whole and draws_all and len(reference.order) - samples >= _slack(by_rank):
        return Fault(
            "other_data",
            f"in one epoch the ranks read {counted(samples, 'sample')}, and one process reads "
            f"{len(reference.order)}",
        )
    return None


def _slack(by_rank: Mapping[int, Epoch]) -> int:
    """Samplers pad or drop less than one batch on each rank."""
    return sum(epoch.batch_size for epoch in by_rank.values())
