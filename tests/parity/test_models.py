"""Models as people write them."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from kit.checks import check_lm, check_mlp, compared, failure, has_note, verdict


def on_meta():
    with torch.device("meta"):
        return models.Transformer(depth=1, tied=True)


def initialise(model, ctx, tie=True):
    model.to_empty(device=ctx.device)
    if tie:
        model.head.weight = model.embed.weight
    for param in p.fsdp2(model).parameters():
        param.detach().to_local().normal_(std=0.1)
    return gp.Setup(model, own_init=True)


def test_meta_device_initialisation():
    assert check_lm(initialise, on_meta).sharpness.best < 1e-5


def test_to_empty_unties_weights():
    report = failure(check_lm, partial(initialise, tie=False), on_meta)
    assert verdict(report) == ("setup", "embed.weight", "untied")


def test_meta_model_needs_own_init():
    with pytest.raises(ValueError, match="own_init=True"):
        check_lm(lambda model, ctx: initialise(model, ctx).model, on_meta)


def test_own_init_must_still_agree_across_replicas():
    def wrap(model):
        model[2].reset_parameters()
        return gp.Setup(DDP(model, init_sync=False), own_init=True)

    assert verdict(failure(check_mlp, wrap)) == ("setup", "2.weight", "replicas_differ")


def test_hugging_face_output_and_batch():
    from transformers import BatchEncoding, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    ids = torch.randint(50, (4, 8))
    batch = BatchEncoding({"input_ids": ids, "labels": ids})
    report = gp.check_parity(
        partial(GPT2LMHeadModel, config), fully_shard, torch.optim.AdamW, batch
    )
    assert report.losses[0] == pytest.approx(np.log(50), rel=0.1)
    assert "lm_head.weight" not in compared(report, "grad")


def test_default_loss_sees_through_softmax():
    def builder():
        return nn.Sequential(nn.Linear(16, 8), nn.Softmax(-1))

    report = failure(check_mlp, p.mean_times(2), builder, loss_fn=None)
    assert verdict(report) == ("grad", "0.weight", "scaled")


def test_default_loss_shows_that_the_last_bias_is_not_reduced():
    def wrap(model):
        fully_shard(model, ignored_params={model[2].bias})

    sgd = partial(torch.optim.SGD, foreach=False)
    report = failure(check_mlp, wrap, loss_fn=None, optim=sgd)
    assert verdict(report) == ("grad", "2.bias", "not_reduced")


def test_default_loss_uses_every_output():
    class TwoHeads(models.Branches):
        def forward(self, x):
            return {"first": self.used(x), "rest": (self.spare(x), x.argmax())}

    assert len(compared(check_mlp(DDP, TwoHeads, loss_fn=None), "grad")) == 4


class Counting(nn.Linear):
    """Its output depends on plain attributes that every forward changes."""

    def __init__(self):
        super().__init__(16, 4)
        self.calls, self.previous = 0, []

    def forward(self, x):
        self.calls += 1
        self.previous.append(x.mean(0))
        return super().forward(x * self.calls + sum(self.previous))


def test_plain_attributes_start_afresh_in_each_replay():
    assert check_mlp(DDP, Counting, accumulate=2, world_size=3).sharpness.worst < 1e-5
    report = failure(check_mlp, p.mean_times(1.0001), Counting)
    assert verdict(report) == ("grad", "weight", "scaled")


def test_attribute_that_a_hook_sets_reaches_every_replay():
    def anneal(model):
        getattr(model, "module", model).calls += 10

    assert check_mlp(DDP, Counting, after_step=anneal).worst.error == 0


def test_python_and_numpy_random_numbers_are_replayed():
    def loss_fn(model, x):
        return models.squared(model, x * random.random() + np.random.rand())

    assert check_mlp(DDP, loss_fn=loss_fn).worst.error == 0


def test_numpy_with_another_bit_generator():
    def wrap(model, ctx):
        np.random.set_bit_generator(np.random.Philox(ctx.rank))
        return DDP(model)

    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.Philox())
    try:
        report = check_mlp(wrap, loss_fn=lambda m, x: models.squared(m, x + np.random.rand()))
    finally:
        np.random.set_bit_generator(usual)
    assert (report.worst.error, report.caveats) == (0, {})


def test_model_that_changes_its_input_in_place():
    def builder():
        return nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(16, 4))

    batch = torch.randn(8, 16)
    kept = batch.clone()
    assert check_mlp(DDP, builder, batch).worst.error == 0
    assert torch.equal(batch, kept)


@pytest.mark.cpu_only  # NCCL has no sparse all-reduce
def test_sparse_gradients():
    builder = partial(nn.Embedding, models.WORDS, 8, sparse=True)
    report = check_lm(DDP, builder, loss_fn=models.squared, optim=torch.optim.SparseAdam)
    assert compared(report, "update") == ["weight"]


def test_complex_parameters():
    def loss_fn(model, x):
        return model(x.to(torch.complex64)).abs().square().mean()

    builder = partial(nn.Linear, 16, 4, dtype=torch.complex64)
    assert check_mlp(DDP, builder, loss_fn=loss_fn, world_size=3).sharpness.best < 1e-5
    report = failure(check_mlp, lambda model: model, builder, loss_fn=loss_fn)
    assert verdict(report) == ("grad", "weight", "not_reduced")


def test_parameter_that_one_rank_alone_uses():
    class Routed(models.Branches):
        def forward(self, x):
            return self.spare(x) if x[0, 0] > 0 else self.used(x)

    def inputs(step, rank):
        return torch.randn(8, 16).abs() * (-1) ** rank

    wrapper = partial(DDP, find_unused_parameters=True)
    assert len(compared(check_mlp(wrapper, Routed, inputs), "grad")) == 4
    assert verdict(failure(check_mlp, lambda m: m, Routed, inputs))[2] == "not_reduced"


def test_batch_norm_buffers_differ_with_a_note():
    report = check_mlp(DDP, models.normed_mlp)
    assert compared(report, "buffer") == [
        "1.running_mean",
        "1.running_var",
        "1.num_batches_tracked",
    ]
    assert has_note(report, "differ between ranks", "1.running_mean")


def test_buffers_named_as_replicated_must_be_equal():
    options = gp.Options(replicated_buffers="*.running_*")
    report = failure(check_mlp, DDP, models.normed_mlp, options=options)
    assert verdict(report) == ("buffer", "1.running_mean", "replicas_differ")


class Tally(nn.Linear):
    def __init__(self):
        super().__init__(16, 4)
        self.register_buffer("positives", torch.zeros(16, dtype=torch.long))

    def forward(self, x):
        self.positives += self.pool((x > 0).sum(0))
        return super().forward(x)

    def pool(self, counts):
        return counts


def pooling(times):
    def pool(counts):
        dist.all_reduce(counts)
        return counts * times

    def wrap(model):
        model.pool = pool
        return DDP(model)

    return wrap


def test_buffer_may_reflect_all_the_batches():
    report = check_mlp(pooling(1), Tally, options=gp.Options(replicated_buffers=["positives"]))
    assert compared(report, "buffer") == ["positives"]


def test_buffer_may_reflect_one_ranks_batches_under_a_global_reference():
    assert compared(check_mlp(DDP, Tally, reference=gp.Reference(batch="global")), "buffer")


def test_buffer_that_reflects_neither_fails():
    assert verdict(failure(check_mlp, pooling(2), Tally))[:2] == ("buffer", "positives")


@pytest.mark.parametrize("broadcast", [True, False])
def test_buffers_that_act_on_the_output(broadcast):
    wrapper = partial(DDP, broadcast_buffers=broadcast)
    options = gp.Options(sync_each_micro_batch=True)
    assert check_mlp(wrapper, models.Centred, accumulate=2, options=options).sharpness.worst < 1e-5


def test_buffer_that_is_made_in_the_first_forward():
    class Cached(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.register_buffer("first", None)

        def forward(self, x):
            self.first = x.mean(0) if self.first is None else self.first
            return super().forward(x + self.first)

    assert compared(check_mlp(fully_shard, Cached), "buffer") == ["first"]


def test_builder_that_hands_out_one_model_does_not_get_it_trained():
    model = models.mlp()
    before = [param.detach().clone() for param in model.parameters()]
    check_mlp(DDP, lambda: model)
    assert all(map(torch.equal, model.parameters(), before))


def test_move_model_off_leaves_the_move_to_the_wrapper():
    def wrap(model):
        assert model[0].weight.device.type == "cpu"
        return fully_shard(model)

    assert check_mlp(wrap, options=gp.Options(move_model=False)).worst.error == 0
