"""Batches as people make them are split, joined, copied and compared by their rows."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

import gradparity as gp
from gradparity._batches.batches import fresh_copy, same_batch
from gradparity._batches.inputs import read_inputs
from gradparity._nested import leaves
from kit.checks import check_lm, check_mlp, failure

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|invariant)")

X = torch.arange(8 * 16.0).view(8, 16) / 100
LETTERS = list("abcdffaa")
RAGGED = [X[: 1 + row % 3] + row for row in range(8)]
Pair = namedtuple("Pair", "x names")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list


def divided(batch, dp_size=2, accumulate=1):
    return read_inputs([batch], 1, dp_size, accumulate, None).steps[0]


def gathered(*batches, accumulate=1, **rest):
    feed = read_inputs(lambda step, rank: batches[rank], 1, len(batches), accumulate, None, **rest)
    return feed.steps[0]


def assert_same(got, want):
    assert type(got) is type(want) and leaves(got).keys() == leaves(want).keys()
    assert same_batch(got, want)


# Each makes a batch of the rows in a slice.
BATCHES = {
    "strings": lambda r: {"x": X[r], "label": LETTERS[r]},
    "collated strings": lambda r: [X[r], tuple(LETTERS[r])],
    "numpy": lambda r: {"id": torch.arange(8)[r], "x": X.numpy()[r]},
    "numpy alone": lambda r: (X.numpy()[r], np.array(LETTERS)[r]),
    "text alone": lambda r: {"text": LETTERS[r], "label": list(range(8))[r]},
    "lists of ids": lambda r: {"ids": X.long().tolist()[r]},
    "coo": lambda r: (X[r].to_sparse(), X[r]),
    "csr": lambda r: (X[r].to_sparse_csr(), X[r]),
    "ragged samples": lambda r: {"x": RAGGED[r]},
    "bare samples": lambda r: RAGGED[r],
    "equal samples": lambda r: {"x": [X[:6] + row for row in range(8)][r], "y": X[r, 0]},
    "detection": lambda r: (tuple(RAGGED[r]), tuple({"boxes": boxes} for boxes in RAGGED[r])),
    "two views": lambda r: {"views": [X[r], -X[r]]},
    "four columns": lambda r: [X[r].long() + column for column in range(4)],
    "constants": lambda r: {"x": X[r], "size": (4, 4), "names": list("xyz"), "t": torch.tensor(2)},
    "named tuple": lambda r: Pair(X[r], LETTERS[r]),
    "dataclass": lambda r: Record(X[r], LETTERS[r]),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_split_and_joined_by_its_rows(name):
    rows = BATCHES[name]
    halves = rows(slice(4)), rows(slice(4, 8))
    for step in (divided(rows(slice(8)), accumulate=2), gathered(*halves, accumulate=2)):
        assert_same(step.by_rank[1].whole, halves[1])
        assert_same(step.by_rank[1].micro[0], rows(slice(4, 6)))
        [join] = step.joins
        assert_same(join.whole, rows(slice(8)))
        assert_same(divided(join.across[1]).by_rank[1].whole, rows(slice(6, 8)))
    assert_same(gathered(*halves).joins[0].whole, rows(slice(8)))
    assert not same_batch(*halves)


@pytest.mark.cpu_only
def test_a_copy_shares_no_array_and_no_list():
    batch = {"x": X.numpy().copy(), "names": list(LETTERS), "nan": torch.tensor([torch.nan])}
    copy = fresh_copy(batch, torch.device("cpu"))
    assert same_batch(copy, batch)
    copy["x"][0], copy["names"][0] = -1, "z"
    assert batch["x"].min() == 0 and batch["names"] == LETTERS


@pytest.mark.cpu_only
def test_a_name_beside_equal_rows_does_not_make_them_differ():
    assert same_batch({"x": X, "shard": "a"}, {"x": X, "shard": "b"})
    assert not same_batch({"x": X, "text": LETTERS}, {"x": X, "text": LETTERS[::-1]})


@pytest.mark.cpu_only
def test_a_short_batch_is_cut_unevenly_and_a_very_short_one_repeats_rows():
    feed = read_inputs([X, X[:7], X[:3]], 3, 2, 2, None)
    sizes = [[len(part) for rank in step.by_rank for part in rank.micro] for step in feed.steps]
    assert sizes == [[2, 2, 2, 2], [2, 2, 2, 1], [1, 1, 1, 1]]
    assert torch.equal(feed.steps[2].joins[0].whole, X[[0, 1, 2, 0]])
    assert "repeated at step 2" in feed.description and "uneven at step 1" in feed.description


@pytest.mark.cpu_only
def test_a_short_batch_is_read_like_those_before_it():
    last = read_inputs([{"x": RAGGED}, {"x": [X, -X]}], 2, 2, 1, None).steps[1]
    assert_same(last.by_rank[1].whole, {"x": [-X]})


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": [X[:6]] * 4}, r"4 \(those of batch\['x'\]\) or 6 .* Add a tensor"),
        ({"x": [X] * 8, "y": X}, r"batch\['x'\] is a list of 8 items with 8 rows.*tuple"),
        ({"x": X, "w": X[:3]}, r"batch\['w'\] has 3 rows, batch\['x'\] has 8 rows"),
        ({"x": X.numpy(), "w": np.ones(3)}, r"batch\['w'\].* or 8"),
        ({"seed": 3}, "no tensor, array or list"),
        (X[:0], "no rows"),
    ],
)
def test_what_is_ambiguous_is_named(batch, message):
    with pytest.raises(ValueError, match=message):
        divided(batch)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": X, "count": 3}, {"x": -X, "count": 4}, "batch['count'] differs"),
        ({"x": X, "extra": X}, {"x": -X}, "not all of them have batch['extra']"),
        (X, X[:, 1:], "batch is (8, 16), (8, 15)"),
        ({"x": [X[:6]] * 4}, {"x": [-X[:6]] * 4}, "rows may be 4"),
    ],
)
def test_what_cannot_be_joined_is_named(first, second, message):
    step = gathered(first, second)
    assert not step.joins and message in step.obstacle
    assert_same(step.by_rank[1].whole, second)


@pytest.mark.cpu_only
def test_a_shared_table_stays_and_packed_tensors_are_joined():
    first, second = ({"patches": X * k, "y": X[:2, 0] + k, "weights": X[0, :5]} for k in (1, 2))
    [join] = gathered(first, second).joins
    assert {key: len(v) for key, v in join.whole.items()} == {"patches": 16, "y": 4, "weights": 5}


@pytest.mark.cpu_only
def test_graphs_are_joined_along_the_diagonal():
    first, second = X[:3, :3], X[:2, :2] + 1
    [join] = gathered((first.to_sparse(), X[:3]), (second.to_sparse(), X[:2])).joins
    assert torch.equal(join.whole[0].to_dense(), torch.block_diag(first, second))


def sentences(step, rank):
    ids = torch.randint(1, 48, (4, 12 - 3 * rank))
    return {"ids": ids, "mask": torch.ones_like(ids), "labels": ids.roll(-1, 1)}


@pytest.mark.cpu_only
def test_the_likeliest_padding_comes_first():
    ids = torch.arange(2, 26).view(4, 6)
    long, short = ({"ids": i, "mask": i > 0, "labels": i + 1} for i in (ids, ids[:, :4]))
    first, *others = gathered(long, short, accumulate=2).joins
    assert [value[-1, -1].item() for value in first.whole.values()] == [0, False, -100]
    assert first.padded[1].micro[0]["ids"].shape == (2, 6) and len(first.across) == 2
    assert any(join.whole["labels"][-1, 0] == -100 for join in others)


@pytest.mark.cpu_only
def test_what_may_be_ids_is_never_padded_out_of_range_on_a_gpu():
    batches = [(X[:, :n].long(), 40 - X[:, :n].long()) for n in (16, 12)]
    for on_cpu in (False, True):
        joins = gathered(*batches, on_cpu=on_cpu).joins
        assert any(join.whole[1].min() < 0 for join in joins) == on_cpu


def test_a_loader_with_a_short_last_batch_is_checked():
    loader = DataLoader(TensorDataset(torch.randn(17, 16)), batch_size=8)
    rest = {"loss_fn": lambda model, batch: model(batch[0]).square().mean()}
    assert check_mlp(DDP, inputs=loader, **rest).steps == 3
    assert (
        failure(check_mlp, lambda model: model, inputs=loader, **rest).findings[0].stage == "grad"
    )


def test_samples_of_any_length_are_checked_against_the_joined_batch():
    def loss_fn(model, batch):
        return torch.stack([model(sample).square().mean() for sample in batch["x"]]).mean()

    def inputs(step, rank):
        return {"x": [torch.randn(2 + row + rank, 16) for row in range(4)]}

    assert check_mlp(DDP, inputs=inputs, loss_fn=loss_fn, reference=gp.Reference(batch="global"))


def test_ranks_padded_to_other_lengths_are_checked():
    def loss_fn(model, batch):
        logits = model(batch["ids"]).transpose(1, 2)
        return F.cross_entropy(logits, batch["labels"], reduction="none").sum(1).mean()

    assert check_lm(DDP, inputs=sentences, loss_fn=loss_fn).passed
