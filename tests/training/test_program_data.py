"""The rows that a program reads."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DistributedSampler

from kit.programs import ROWS, fails, is_split, passes, program, reconstruct, rows

pytestmark = pytest.mark.cpu_only


def test_ranks_that_read_the_same_rows():
    same = program(batch=lambda ctx, step: rows(step)[: ROWS // ctx.world_size])
    assert "ranks 0, 1 read the same rows" in fails(same, "data", "duplicated_data", 0).detail


def test_another_batch_size_gives_both_sizes():
    larger = program(batch=lambda ctx, step: rows(10 * step + ctx.rank))
    assert "16 rows on the ranks together, and 8 in" in fails(larger, "data", "other_data").detail


def test_rows_that_are_lost_later():
    def batch(ctx, step):
        return rows(step * ctx.world_size).chunk(ctx.world_size)[ctx.rank]

    assert "lack 8 of" in fails(program(batch=batch), "data", "other_data", step=1).detail


@pytest.mark.parametrize("sets_epoch", [True, False])
def test_an_epoch_that_repeats_its_order(sets_epoch):
    def batch(ctx, step):
        sampler = DistributedSampler(range(2 * ROWS))
        sampler.set_epoch(step // 2 if sets_epoch else 0)
        return rows(0, 2 * ROWS)[list(sampler)].chunk(2)[step % 2]

    passes(program(batch=batch, steps=4), caveats=[] if sets_epoch else ["repeated_data"])


def drawn(ctx, step):
    return rows(10 * step + ctx.rank + 100 * ctx.world_size, ROWS // ctx.world_size)


def test_rows_that_are_drawn_by_rank_are_handed_over():
    def by_criterion(model, batch):
        return nn.MSELoss()(model(batch), batch)

    def divided_twice(model, batch):
        return by_criterion(model, batch) / (2 if is_split() else 1)

    assert "handed_over" in {
        e.kind
        for e in passes(program(batch=drawn, loss=by_criterion), caveats=["unseen_data"]).exemptions
    }
    fails(program(batch=drawn, loss=divided_twice), "grad", "scaled", 0)


def test_labels_that_cannot_be_handed_over():
    report = passes(program(batch=drawn, loss=reconstruct), caveats=["unseen_data", "unseen_loss"])
    assert "are 1 times the mean" in report.caveats["unseen_loss"]


def test_ranks_that_each_go_through_all_rows():
    def batch(ctx, step):
        """Rank 1 has the same rows as rank 0, an update later."""
        parts = rows(0, 64).split(ROWS // ctx.world_size)
        return parts[2 + step - ctx.rank] if is_split() else parts[-1 - step]

    twice = program(batch=batch, loss=lambda model, batch: model(batch).square().mean(), steps=4)
    fails(twice, "data", "duplicated_data")


def padded(ctx, step):
    sequences = [torch.arange(1, 3 + i) + step for i in range(ROWS)]
    own = sequences[ctx.rank * 4 :][: ROWS // ctx.world_size]
    return nn.utils.rnn.pad_sequence(own, batch_first=True)


class Scores(nn.Embedding):
    def __init__(self, masks):
        super().__init__(16, 4)
        self.masks = masks

    def forward(self, ids):
        scores = super().forward(ids).square().sum(-1)
        return scores * (ids != 0) if self.masks else scores


def test_a_loss_may_add_up_padding_that_the_model_has_masked():
    def train(masks):
        return program(lambda: Scores(masks), batch=padded, loss=lambda m, x: m(x).sum() / len(x))

    passes(train(masks=True))
    fails(train(masks=False), "grad", "depends_on_split")


@pytest.mark.parametrize("counts_all", [True, False])
def test_rows_that_are_padded_to_other_lengths(counts_all):
    def loss(model, ids):
        tokens = sum(itertools.islice(itertools.count(2), ROWS)) / (2 if is_split() else 1)
        total = F.cross_entropy(model(ids).transpose(1, 2), ids, ignore_index=0, reduction="sum")
        return total / (tokens if counts_all else ids.count_nonzero())

    train = program(
        lambda: nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16)), batch=padded, loss=loss
    )
    if counts_all:
        assert "data" in {comparison.stage for comparison in passes(train).comparisons}
    else:
        fails(train, "grad", step=0)
