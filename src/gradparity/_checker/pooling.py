"""The buffers that one step leaves if the ranks pool them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradparity._checker.replay import Reading, StepReplay
from gradparity._reference.passes import End
from gradparity._tolerance.distance import measure
from gradparity._tolerance.noise import Tensors


def pooled_ends(
    replay: StepReplay, rank_ends: Sequence[End], joined: Sequence[Reading]
) -> Iterator[tuple[str, End]]:
    """Each way of pooling, described. The reference must hold the step's first weights."""
    by_rank = [end.buffers for end in rank_ends]
    for reading in joined:
        if (done := replace(replay, reading=reading).try_run()) is None:
            continue
        end = done.ends[0]
        if done.drew_numbers:
            end = _with_the_ranks_masks(end, by_rank, replay.rank_starts[0].buffers)
        yield reading.description, end
    if len(by_rank) > 1:
        means = pooled(by_rank, lambda name, values: values.mean(0))
        yield "the mean of the ranks'", replace(rank_ends[0], buffers_by_micro_batch=[means])


def pooled(by_rank: Sequence[Tensors], pool: Callable[[str, Tensor], Tensor]) -> dict[str, Tensor]:
    """`pool` gets a buffer's name, and the ranks' values stacked along dim 0."""
    result = dict(by_rank[0])
    for name, first in by_rank[0].items():
        if all(name in buffers and buffers[name].shape == first.shape for buffers in by_rank):
            wide = torch.promote_types(first.dtype, torch.float64)
            values = torch.stack([buffers[name] for buffers in by_rank]).to(wide)
            result[name] = pool(name, values).to(first.dtype)
    return result


def _with_the_ranks_masks(joined: End, by_rank: Sequence[Tensors], start: Tensors) -> End:
    """The joined batch drew other masks, so it only shows how the ranks' own values combine."""

    def nearest(name: str, values: Tensor) -> Tensor:
        target = joined.buffers.get(name)
        options = [values.mean(0)]
        if target is None or target.shape != options[0].shape or not target.numel():
            return options[0]
        if name in start and start[name].shape == target.shape:
            before = start[name].to(values)
            options.append(before + (values - before).sum(0))
        if not values.is_complex():
            options += [values.amax(0), values.amin(0)]
        return min(options, key=lambda option: measure(option, target).error)

    return replace(joined, buffers_by_micro_batch=[pooled(by_rank, nearest)])
