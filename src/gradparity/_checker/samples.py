"""Which samples the ranks' loaders read, going by their indices, which no augmentation can hide.

Each sampler's order is known for the whole epoch, so a fault shows at the first update.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gradparity._sources import Epoch, distinct_epochs
from gradparity._wording import counted, name_ranks


class Fault(NamedTuple):
    cause: str
    detail: str


def find_fault(own: Epoch, by_rank: Mapping[int, Epoch], cuts_batches: bool) -> Fault | None:
    """`by_rank` has the data ranks. `cuts_batches` says that each may use a part of its batches."""
    if own.order is None or any(epoch.order is None for epoch in by_rank.values()):
        return None
    distinct = distinct_epochs(by_rank)
    is_smaller = all(epoch.batch_size < own.batch_size for epoch in by_rank.values())
    if len(distinct) < len(by_rank) and (is_smaller or not cuts_batches):
        batches = [epoch.first_batch for epoch in by_rank.values()]
        twins = [rank for rank, epoch in by_rank.items() if batches.count(epoch.first_batch) > 1]
        return Fault("duplicated_data", f"{name_ranks(twins)} read the same samples")
    is_shared_out = all(epoch.is_shared_out(len(distinct)) for epoch in distinct.values())
    if len(distinct) > 1 and is_shared_out and (detail := _other_data_sets(own, distinct)):
        return Fault("other_data", detail)
    if len({epoch.data.whole() for epoch in distinct.values()}) > 1:
        return None  # Each rank has a file of its own, and its indices say nothing.
    return _in_the_orders(own, distinct)


def leaves_own_samples(own: Epoch, by_rank: Mapping[int, Epoch]) -> bool:
    """Whether the ranks read samples that one process holds out."""
    if not own.is_whole_order or len(set(own.order or ())) != own.data.size:
        return False
    return not set(own.order or ()).issuperset(i for e in by_rank.values() for i in e.order or ())


def _other_data_sets(own: Epoch, by_rank: Mapping[int, Epoch]) -> str:
    first, *others = (epoch.data for epoch in by_rank.values())
    sharing = f"{name_ranks(by_rank)} share out the indices of"
    if any((data.size, data.members) != (first.size, first.members) for data in others):
        return f"{sharing} data sets that have other samples, as after a split without a seed"
    if len({data.whole() for data in (first, *others) if data.contents is not None}) > 1:
        return f"{sharing} data sets in which one index gives other values on each rank"
    size = first.size or 0
    if (own.data.size or 0) - size >= _slack(by_rank):
        return f"{sharing} {counted(size, 'sample')}, and one process has {own.data.size}"
    return ""


def _in_the_orders(own: Epoch, by_rank: Mapping[int, Epoch]) -> Fault | None:
    assert own.order is not None
    if len(set(own.order)) < len(own.order):
        return None  # It draws with replacement.
    orders = [index for epoch in by_rank.values() for index in epoch.order or ()]
    samples = len(set(orders))
    is_whole = own.is_whole_order and all(epoch.is_whole_order for epoch in by_rank.values())
    excess = len(orders) - len(own.order)
    padding = excess if is_whole and 0 < excess < _slack(by_rank) else 0
    # A sampler that draws a few of many samples for each rank rightly meets some twice.
    draws_all = not own.is_whole_order or (own.data.size or 0) - len(own.order) < own.batch_size
    if len(orders) - samples > padding and draws_all:
        return Fault(
            "duplicated_data",
            f"in one epoch the ranks read {len(orders) - samples} of {len(orders)} samples a "
            "second time, and one process reads none twice",
        )
    if is_whole and draws_all and len(own.order) - samples >= _slack(by_rank):
        return Fault(
            "other_data",
            f"in one epoch the ranks read {counted(samples, 'sample')}, and one process reads "
            f"{len(own.order)}",
        )
    return None


def _slack(by_rank: Mapping[int, Epoch]) -> int:
    """Samplers pad or drop less than one batch on each rank."""
    return sum(epoch.batch_size for epoch in by_rank.values())
