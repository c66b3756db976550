"""Each rank has a part of every sequence."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn import attention

import gradparity as gp
from catalogue import parallel as p
from catalogue.as_program import check_as_program
from catalogue.correct import LIKE_BF16
from catalogue.entries import on_lm
from catalogue.models import WORDS
from kit.checks import check_lm, failure, verdict

LENGTH = 128  # torch's ring attention needs quarters that are multiples of 32


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(WORDS, 64), nn.Linear(64, 3 * 64, bias=False)
        self.head = nn.Linear(64, WORDS, bias=False)
        self.register_buffer("positions", torch.randn(LENGTH, 64), persistent=False)

    def forward(self, ids):
        x = self.embed(ids)
        x = x + self.positions.to(x.dtype)
        heads = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4).contiguous()
        return self.head(x + self.attend(*heads).transpose(1, 2).flatten(2)).clone()

    def attend(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def sequences(step, rank):
    return torch.randint(WORDS, (2, LENGTH)), torch.randint(WORDS, (2, LENGTH))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1).float(), batch[1].flatten())


check = partial(check_lm, builder=Decoder, inputs=sequences, loss_fn=loss_fn, steps=2)


def sharded(model, ctx, **options):
    """Over the data and the context alike, which also averages the gradients over both."""
    fully_shard(model, mesh=ctx.mesh._flatten() if ctx.mesh.ndim > 1 else ctx.mesh, **options)


def ring_attention(model, ctx, kernel, cuts_positions=True, **options):
    from torch.distributed.tensor.experimental import context_parallel

    def forward_backward(model, batch):
        if not cuts_positions:
            model.positions = model.positions[: LENGTH // 2]
        buffers = [*batch, model.positions][: 2 + cuts_positions]
        dims = [1, 1, 0][: len(buffers)]
        with (
            attention.sdpa_kernel(getattr(attention.SDPBackend, kernel)),
            context_parallel(ctx.mesh["cp"], buffers=buffers, buffer_seq_dims=dims),
        ):
            loss = loss_fn(model, batch)
            loss.backward()
        return loss.detach()

    sharded(model, ctx, **options)
    return gp.Setup(model, forward_backward=forward_backward)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("kernel", "mesh", "options", "declared"),
    [
        ("EFFICIENT_ATTENTION", {"cp": 2}, {}, {}),
        ("FLASH_ATTENTION", {"cp": 2}, {"mp_policy": p.BF16}, {"reference": LIKE_BF16}),
        (
            "FLASH_ATTENTION",
            {"dp": 2, "cp": 2},
            {"mp_policy": p.BF16},
            {"precision": torch.bfloat16},
        ),
    ],
    ids=["fp32", "bf16_like_for_like", "bf16_declared_beside_dp"],
)
def test_torchs_context_parallel(kernel, mesh, options, declared):
    wrap = partial(ring_attention, kernel=kernel, **options)
    report = check(wrap, mesh=mesh, **declared)
    assert report.caveats == {}, report


@pytest.mark.usefixtures("gpu")
def test_positions_that_are_not_cut_with_the_tokens_are_caught():
    wrap = partial(ring_attention, kernel="EFFICIENT_ATTENTION", cuts_positions=False)
    report = failure(check, wrap, mesh={"cp": 2})
    assert verdict(report)[0] == "loss", report


@contextmanager
def own_part(model, part):
    whole, model.positions = model.positions, model.positions[part]
    yield
    model.positions = whole


def gathered_keys(model, ctx, offsets_mask=True, **options):
    group, half = ctx.mesh.get_group("cp"), LENGTH // 2
    part = slice(group.rank() * half, (group.rank() + 1) * half)
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=ctx.device).tril()

    def attend(query, key, value):
        own = DTensor.from_local(torch.stack([key, value]), ctx.mesh["cp"], [Shard(3)])
        rows = mask[part] if offsets_mask else mask[:half]
        return F.scaled_dot_product_attention(
            query, *own.full_tensor(grad_placements=[Partial()]), rows
        )

    def own_loss(model, batch):
        with own_part(model, part):
            return loss_fn(model, [tensor[:, part] for tensor in batch])

    model.attend = attend
    sharded(model, ctx, **options)
    return gp.Setup(model, loss_fn=own_loss)


def test_gathered_keys_beside_data_parallel():
    report = check(gathered_keys, mesh={"dp": 2, "cp": 2})
    assert report.caveats == {}, report


def test_gathered_keys_in_bfloat16():
    wrap, rest = (
        partial(gathered_keys, mp_policy=p.BF16),
        {"reference": LIKE_BF16, "mesh": {"cp": 2}},
    )
    report = check(wrap, **rest)
    assert report.caveats == {}, report
    report = failure(check, partial(wrap, offsets_mask=False), **rest)
    assert verdict(report)[0] in ("loss", "grad"), report


def as_program(wrapper, **rest):
    return check_as_program(**on_lm(wrapper, Decoder, sequences, loss_fn=loss_fn, steps=2, **rest))


def test_gathered_keys_in_a_program():
    assert as_program(gathered_keys, mesh={"cp": 2}).caveats == {}
    report = failure(as_program, partial(gathered_keys, offsets_mask=False), mesh={"cp": 2})
    assert verdict(report)[0] in ("data", "forward", "grad"), report


@pytest.mark.usefixtures("gpu")
def test_torchs_context_parallel_in_a_program():
    wrap = partial(ring_attention, kernel="EFFICIENT_ATTENTION")
    assert as_program(wrap, mesh={"cp": 2}).caveats == {}
    report = failure(as_program, partial(wrap, cuts_positions=False), mesh={"cp": 2})
    assert verdict(report)[0] in ("data", "forward", "grad"), report


def test_a_mean_of_means_over_unequal_parts_of_the_sequences_is_explained():
    def padded(step, rank):
        ids, labels = sequences(step, rank)
        labels[:, -LENGTH // 4 :] = -100
        return ids, labels

    first = failure(check, gathered_keys, inputs=padded, mesh={"cp": 2}).findings[0]
    assert (first.stage, first.cause) == ("loss", "depends_on_split"), first
    assert "1.5 on rank 0, 3 on rank 1" in first.detail
