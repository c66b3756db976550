"""The rows that a program reads."""

import itertools

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import gradparity as gp
from kit.programs import (
    ROWS,
    fails,
    is_split,
    join,
    mlp,
    passes,
    program,
    reconstruct,
    rows,
    summed,
)

pytestmark = [pytest.mark.cpu_only, pytest.mark.as_program]


def test_ranks_that_read_the_same_rows():
    same = program(batch=lambda ctx, step: rows(step)[: ROWS // ctx.world_size])
    assert "ranks 0, 1 read the same rows" in fails(same, "data", "duplicated_data", 0).detail


def test_another_batch_size_gives_both_sizes():
    larger = program(batch=lambda ctx, step: unseen(10 * step + ctx.rank, 8 - ctx.world_size))
    assert "12 rows on the ranks together, and 7 in" in fails(larger, "data", "other_data").detail


def unseen(seed, count):
    """From a source that cannot be handed over."""
    return torch.from_numpy(numpy.random.default_rng(seed).normal(size=(count, 8))).float()


def test_equal_rows_on_all_ranks_and_on_one_process():
    fails(program(batch=lambda ctx, step: rows(step)), "data", "duplicated_data", 0)


def test_equal_rows_under_ddp_are_no_clean_pass_for_a_model_that_communicates():
    def build():
        model = mlp()
        model[0].register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1)))
        return model

    passes(program(build, batch=lambda ctx, step: rows(step)), caveats=["unseen_data"])


@pytest.mark.parametrize("source", [rows, unseen])
def test_a_constant_batch_for_each_rank(source):
    def batch(ctx, step):
        return source(10 * step + ctx.rank, ROWS)

    report = passes(program(batch=batch), caveats=[] if source is rows else ["unseen_data"])
    assert "16" in " ".join([*report.notes, *report.caveats.values()])
    fails(program(batch=batch, loss=summed), "grad", "scaled", 0)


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


def drawn_unseen(ctx, step):
    return unseen(10 * step + ctx.rank + 100 * ctx.world_size, ROWS // ctx.world_size)


def test_rows_that_are_drawn_by_rank_are_handed_over():
    assert "handed_over" in {each.kind for each in passes(program(batch=drawn)).exemptions}
    fails(program(batch=drawn, loss=summed), "grad", "scaled", 0)


def test_the_inputs_of_models_are_handed_over_where_there_is_no_source():
    def by_criterion(model, batch):
        return nn.MSELoss()(model(batch), batch)

    def divided_twice(model, batch):
        return by_criterion(model, batch) / (2 if is_split() else 1)

    passes(program(batch=drawn_unseen, loss=by_criterion), caveats=["unseen_data"])
    fails(program(batch=drawn_unseen, loss=divided_twice), "grad", "scaled", 0)


def test_labels_that_cannot_be_handed_over():
    report = passes(program(batch=drawn_unseen), caveats=["unseen_data", "unseen_loss"])
    assert "are 1 times the mean" in report.caveats["unseen_loss"]


def denoising(target=lambda noise: noise, spread=lambda: 1.0, seed=None):
    def loss(model, batch):
        generator = None if seed is None else torch.Generator().manual_seed(seed())
        noise = torch.empty_like(batch).normal_(0.0, spread(), generator=generator)
        return (model(batch + noise) - target(noise)).square().mean()

    return program(loss=loss)


def test_noise_that_is_drawn_in_the_loop():
    passes(denoising())
    fails(denoising(target=lambda noise: noise.flip(0) if dist.get_rank() else noise), "grad")


@pytest.mark.filterwarnings("ignore::gradparity.ParityWarning")
def test_noise_of_another_spread_is_not_handed_over():
    report = gp.check_training(
        denoising(spread=dist.get_world_size), options=gp.Options(waive=["unseen_loss"])
    )
    assert set(report.caveats) == {"unseen_data"}


def test_ranks_that_draw_the_same_noise():
    seeds = itertools.count()
    passes(denoising(seed=lambda: next(seeds)), caveats=["shared_randomness"])


def test_ranks_that_draw_their_noise_of_the_update_before():
    seeds = itertools.count()
    repeating = denoising(seed=lambda: dist.get_rank() if is_split() else next(seeds))
    passes(repeating, caveats=["repeated_randomness"])


def test_windows_that_are_drawn_ahead_and_accumulated_by_the_world_size():
    def train(ctx):
        join(ctx)
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.AdamW(model.parameters())
        table = rows(0, 4096)

        def draw():
            return table[torch.randint(len(table), (4,))]

        batch = draw()
        for _ in range(3):
            with torch.no_grad():
                for _ in range(3 if ctx.rank == 0 else 0):
                    model.module(draw())
            for _ in range(4 // ctx.world_size):
                loss = reconstruct(model, batch) * ctx.world_size / 4
                batch = draw()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    passes(train)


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
