"""A program's loaders: their batches are handed over, and their samples are judged by index."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    random_split,
)

from gradparity import Options, Restart
from kit.programs import fails, is_split, join, mlp, passes, rows, update

pytestmark = [pytest.mark.cpu_only, pytest.mark.as_program]


class Pairs(Dataset):
    def __init__(self, size=64, augment=lambda x: x):
        self.inputs = rows(0, size)
        self.augment = augment

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.augment(self.inputs[index]), self.inputs[index].flip(0)


def jitter(x):
    return x + torch.randn_like(x) * random.random()


def shuffled(data, **options):
    """torch's idiom, in which one process has another order than the ranks."""
    sampler = DistributedSampler(data) if is_split() else None
    return DataLoader(data, share(), sampler is None, sampler, **options)


def share():
    return 8 // dist.get_world_size()


def squared(model, x, y):
    return F.mse_loss(model(x), y)


def fit(ctx, data=Pairs, loader=shuffled, loss=squared, epochs=1, rate=lambda: 0.01, build=mlp):
    join(ctx)
    torch.manual_seed(0)
    model = DistributedDataParallel(build())
    optimizer = torch.optim.AdamW(model.parameters(), rate())
    batches = loader(data())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9 * length_of(batches))
    torch.manual_seed(1 + ctx.rank)
    for epoch in range(epochs):
        getattr(batches.sampler, "set_epoch", int)(epoch)
        for batch in batches:
            update(model, optimizer, loss(model, *batch))
            optimizer.zero_grad()
            schedule.step()


def length_of(loader):
    return 1 if isinstance(loader.dataset, IterableDataset) else len(loader)


def with_(**parts):
    return partial(fit, **parts)


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_and_augmented_samples(workers):
    loader = partial(shuffled, num_workers=workers, persistent_workers=bool(workers))
    passes(with_(data=partial(Pairs, 16, jitter), loader=loader, epochs=2))


def test_labels_are_the_ranks_too():
    def other_labels(model, x, y):
        return squared(model, x, y.roll(dist.get_rank(), 0))

    fails(with_(data=partial(Pairs, augment=jitter), loss=other_labels), "grad", step=0)


def test_the_copies_that_a_sampler_pads_an_epoch_with():
    assert passes(with_(data=partial(Pairs, 11), epochs=2)).steps == 4


def sampled(data, size=None, **options):
    return DataLoader(data, size or share(), sampler=DistributedSampler(data, **options))


def own_half(data):
    return Subset(data, range(dist.get_rank(), len(data), dist.get_world_size()))


def held_out(seed):
    return random_split(Pairs(4000), [3000, 1000], torch.Generator().manual_seed(seed))[0]


FAULTS = {
    "no_sampler": (
        {"data": partial(Pairs, augment=jitter), "loader": lambda data: DataLoader(data, share())},
        "duplicated_data",
    ),
    "no_sampler_and_a_constant_batch": (
        {"data": partial(Pairs, augment=jitter), "loader": lambda data: DataLoader(data, 4)},
        "duplicated_data",
    ),
    "each_rank_shuffles_all_samples": (
        {"data": partial(Pairs, 4000), "loader": lambda data: DataLoader(data, share(), True)},
        "duplicated_data",
    ),
    "sampler_seeded_by_rank": (
        {"data": partial(Pairs, 4000), "loader": lambda data: sampled(data, seed=dist.get_rank())},
        "duplicated_data",
    ),
    "sharded_twice": ({"data": lambda: own_half(Pairs()), "loader": sampled}, "other_data"),
    "split_by_rank": ({"data": lambda: held_out(dist.get_rank())}, "other_data"),
    "a_part_of_the_data": ({"data": lambda: Pairs(64 // dist.get_world_size())}, "other_data"),
    "sampler_for_more_ranks": (
        {"loader": lambda data: sampled(data, num_replicas=dist.get_world_size() ** 2)},
        "other_data",
    ),
    "scaled_on_one_rank": (
        {"data": lambda: Pairs(augment=lambda x: jitter(x) * (1 + dist.get_rank()))},
        "other_data",
    ),
    "scaled_on_one_rank_in_the_loop": (
        {"loss": lambda model, x, y: squared(model, x * (1 + dist.get_rank()), y)},
        "other_data",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_shows_at_the_first_update(name):
    parts, cause = FAULTS[name]
    fails(with_(**parts), "data", cause, step=0, steps=1)


def test_samples_that_all_ranks_prepare_otherwise_are_no_clean_pass():
    scaled = with_(data=lambda: Pairs(augment=lambda x: x / dist.get_world_size()))
    passes(scaled, 2, caveats=["unseen_data"])


def test_ranks_that_train_on_what_one_process_holds_out():
    passes(with_(data=lambda: held_out(dist.get_world_size())), 2, caveats=["unseen_data"])


def test_subsets_in_place_of_a_sampler():
    passes(with_(data=lambda: own_half(Pairs()), loader=lambda d: DataLoader(d, share(), True)), 2)


def test_ranks_that_each_load_the_whole_batch_and_use_a_part():
    def own_part(model, x, y):
        return squared(model, *(t.chunk(dist.get_world_size())[dist.get_rank()] for t in (x, y)))

    passes(with_(loader=lambda data: DataLoader(data, 8), loss=own_part), 2)


def test_an_evaluation_that_every_rank_makes_in_full():
    def train(ctx):
        join(ctx)
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.AdamW(model.parameters())
        for epoch in range(2):
            total = sum(squared(model.module, *b).item() for b in DataLoader(Pairs(16), 8))
            for batch in sampled(Pairs(16), seed=epoch):
                update(model, optimizer, squared(model, *batch))
                optimizer.zero_grad()
        return total

    assert "result" in {each.stage for each in passes(train).comparisons}


constant = partial(sampled, size=4)


def test_a_constant_batch_with_a_schedule_by_the_length_of_the_loader():
    report = passes(with_(data=partial(Pairs, 24), loader=constant, epochs=2))
    assert report.steps == 6 and "has 4 rows" in report.notes[0] and "the 8" in report.notes[0]


def test_a_constant_batch_that_the_loss_counts_on_too():
    def loss(model, x, y):
        return squared(model, x.view(4, 8), y)

    passes(with_(loader=constant, loss=loss), 1, caveats=["unseen_data"])


def test_a_constant_batch_that_one_process_makes_up_for_by_accumulating():
    def train(ctx):
        join(ctx)
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.AdamW(model.parameters())
        accumulate = 2 // ctx.world_size
        for number, batch in enumerate(constant(Pairs(24, jitter)), 1):
            (squared(model, *batch) / accumulate).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()

    assert passes(train).steps == 3


def test_a_rate_that_grows_with_a_constant_batch():
    def growing(rate, loader=constant):
        return with_(loader=loader, rate=lambda: rate(dist.get_world_size(), dist.get_rank()))

    passes(growing(lambda size, rank: 0.01 * size), 2, caveats=["unseen_rate"])
    fails(growing(lambda size, rank: 0.01 / size), "update", step=0)
    fails(growing(lambda size, rank: 0.01 * size * (1 + rank)), "update", step=0)
    fails(growing(lambda size, rank: 0.01 * size, sampled), "update", step=0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_masked_sentences_that_are_padded_to_the_longest(side):
    def collate(sentences):
        ids = nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_side=side)
        return ids.masked_fill((torch.rand(ids.shape) < 0.3) & (ids > 0), 15), ids

    def loss(model, masked, ids):
        total = F.cross_entropy(model(masked).mT, ids, ignore_index=0, reduction="sum")
        return total / len(ids)

    train = with_(
        data=lambda: [torch.arange(1, 3 + i % 11) for i in range(40)],
        loader=partial(shuffled, collate_fn=collate),
        loss=loss,
        build=lambda: nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16)),
    )
    passes(train, 3)


class Stream(IterableDataset):
    def __init__(self, part):
        self.part = part

    def __iter__(self):
        return (Pairs()[index] for index in self.part(dist.get_rank(), dist.get_world_size()))


def test_a_stream_has_no_indices():
    def streaming(part):
        return with_(data=partial(Stream, part), loader=lambda data: DataLoader(data, share()))

    passes(streaming(lambda rank, size: range(rank, 64, size)), 2)
    passes(streaming(lambda rank, size: range(32 * rank, 64)), 2, caveats=["unseen_data"])
    fails(streaming(lambda rank, size: range(64)), "data", "duplicated_data")


def resumable(ctx, skips):
    join(ctx)
    torch.manual_seed(0)
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    done = 0
    if ctx.restarted:
        done, weights, state = torch.load(ctx.folder / "last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step, batch in enumerate(shuffled(Pairs()), 0 if skips else done):
        if step >= done:
            update(model, optimizer, squared(model, *batch))
            optimizer.zero_grad()
            if ctx.rank == 0:
                torch.save(
                    (step + 1, model.state_dict(), optimizer.state_dict()), ctx.folder / "last.pt"
                )
            dist.barrier()


def test_the_place_in_a_shuffled_epoch_across_a_restart():
    restart = {"steps": 4, "restart": Restart(after=2)}
    passes(partial(resumable, skips=True), **restart)
    lost = partial(resumable, skips=False)
    fails(lost, "data", "other_data", step=2, **restart)
    waived = Options(waive=["other_data", "repeated_data", "unseen_data", "unseen_loss"])
    report = passes(lost, options=waived, **restart)
    assert "waived" in {each.kind for each in report.exemptions}


def contrastive(gather):
    def train(ctx):
        join(ctx)
        torch.manual_seed(0)
        model = DistributedDataParallel(mlp(nn.Dropout(0.1)))
        optimizer = torch.optim.AdamW(model.parameters())
        torch.manual_seed(ctx.rank)
        data = Pairs(32)
        for x, _ in DataLoader(data, 16 // ctx.world_size, sampler=DistributedSampler(data)):
            first, second = model(torch.cat([x, x + torch.randn_like(x) / 10])).chunk(2)
            scores = first @ torch.cat(gather(second.contiguous())).T
            labels = torch.arange(len(x)) + ctx.rank * len(x)
            update(model, optimizer, F.cross_entropy(scores, labels))
            optimizer.zero_grad()

    return train


def test_a_gather_outside_autograd_in_a_loss_over_two_noisy_views():
    def without_gradients(own):
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own.detach())
        parts[dist.get_rank()] = own
        return parts

    passes(contrastive(all_gather))
    fails(contrastive(without_gradients), "grad", step=0)
