"""Which batch the ranks must match, and the passes that must not be silent."""

import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import layers, models
from catalogue import parallel as p
from catalogue.correct import FP16_LOSS, FSDP2_BF16, LIKE_BF16
from catalogue.entries import ADAM, on_lm, on_mlp
from gradparity._options import CAVEATS
from kit.checks import check_mlp, failure, verdict


def caveats(arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = gp.check_parity(**arguments)
    warned = [w.message.name for w in caught if w.category is gp.ParityWarning]
    assert warned == list(report.caveats)
    assert all(name in str(report).splitlines()[0] for name in warned)
    return warned


def dropping():
    return nn.Sequential(nn.Dropout(0.2), models.mlp())


def normed():
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8))


def seeded(seed):
    def wrap(model):
        seed(0)
        return DDP(model)

    return wrap


def same_shards(model):
    fully_shard(model)
    model[0].weight.detach().to_local().normal_(
        generator=torch.Generator(model[0].weight.device).manual_seed(0)
    )
    return gp.Setup(model, own_init=True)


def no_loss(model):
    return gp.Setup(DDP(model), forward_backward=lambda m, x: models.squared(m, x).backward())


def uneven(loss_fn, builder=models.mlp, wrapper=DDP, **rest):
    return on_mlp(wrapper, builder, layers.unequal_rows, loss_fn=loss_fn, **rest)


def dropout_between_shards(spoil=lambda model: None):
    def builder():
        return nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.1), nn.Linear(32, 16))

    def wrap(model, ctx):
        parallelize_module(model, ctx.mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        spoil(model)

    return on_mlp(wrap, builder, mesh=p.TP, optim=partial(ADAM, foreach=False))


FIRING = {
    "depends_on_split": lambda: uneven(layers.mean_of_means),
    "shared_randomness": lambda: on_mlp(seeded(torch.manual_seed), dropping),
    "repeated_randomness": lambda: on_mlp(
        lambda m, ctx: gp.Setup(DDP(m), after_step=lambda _: torch.manual_seed(ctx.rank)), dropping
    ),
    "nothing_distributed": lambda: on_mlp(lambda model: model, mesh=p.TP),
    "blunt_update": lambda: on_lm(
        lambda model: DDP(model.bfloat16()),
        optim=partial(ADAM, lr=1e-5),
        precision=gp.Precision(torch.bfloat16, torch.bfloat16, torch.bfloat16),
    ),
    "skipped_steps": lambda: on_lm(
        p.with_scaler(FP16_LOSS, init_scale=2.0**25), loss_fn=FP16_LOSS, steps=9
    ),
    "unseen_gradients": lambda: on_mlp(lambda m: gp.Setup(DDP(m), read_grads=lambda m: None)),
    "unseen_loss": lambda: on_mlp(no_loss),
    "equal_shards": lambda: on_mlp(same_shards),
    "dropout_off": dropout_between_shards,
}
# These fire in tests/training.
OF_PROGRAMS = ("repeated_data", "unseen_data", "unseen_state", "unseen_rate")


@pytest.mark.parametrize("name", [name for name in CAVEATS if name not in OF_PROGRAMS])
def test_caveat_fires(name):
    assert caveats(FIRING[name]()) == [name]


@pytest.mark.parametrize(
    ("spoil", "stage"),
    [
        (lambda model: model[2].weight.register_hook(lambda grad: grad * 2), "grad"),
        (lambda model: setattr(model[1], "p", 0.2), "loss"),
        (nn.Module.eval, "loss"),
    ],
    ids=["a wrong gradient", "another rate", "eval mode"],
)
def test_no_fault_hides_behind_dropout_that_is_turned_off(spoil, stage):
    assert verdict(failure(gp.check_parity, **dropout_between_shards(spoil)))[0] == stage


def test_a_caveat_can_be_waived_or_made_an_error():
    arguments = FIRING["depends_on_split"]()
    assert caveats(arguments | {"options": gp.Options(waive=["depends_on_split"])}) == []
    with warnings.catch_warnings(), pytest.raises(gp.ParityWarning, match="joined batch"):
        warnings.simplefilter("error", gp.ParityWarning)
        gp.check_parity(**arguments)


@pytest.mark.parametrize("module", [np.random, random], ids=["numpy", "python"])
def test_shared_seeds_of_other_libraries(module):
    name = module.__name__

    def loss_fn(model, x):
        return models.squared(model, x + __import__(name, fromlist=["_"]).random())

    wrapper = seeded(lambda seed: __import__(name, fromlist=["_"]).seed(seed))
    assert caveats(on_mlp(wrapper, loss_fn=loss_fn)) == ["shared_randomness"]


def test_an_axis_that_is_never_used():
    wrapper = lambda model, ctx: fully_shard(model, mesh=ctx.mesh["dp"])  # noqa: E731
    with pytest.warns(gp.ParityWarning, match="axis 'tp'"):
        check_mlp(wrapper, mesh=p.DP_TP, steps=1)


MODELS = {
    "plain": {},
    "dropout": {"builder": dropping},
    "batch_norm": {"builder": normed},
    "both": {"builder": models.normed_mlp},
    "bfloat16": {"wrapper": FSDP2_BF16, "reference": LIKE_BF16},
    "declared": {"wrapper": FSDP2_BF16, "precision": torch.bfloat16},
}


def few_labels(loss_fn):
    return lambda model, batch: loss_fn(model, (batch[0], batch[1].clamp(max=3)))


@pytest.mark.parametrize("kind", MODELS)
def test_a_mean_of_means_is_a_caveat_and_its_fix_is_clean(kind):
    assert caveats(uneven(few_labels(layers.mean_of_means), **MODELS[kind])) == ["depends_on_split"]
    assert caveats(uneven(few_labels(layers.over_all_rows), **MODELS[kind])) == []


def test_a_wrong_count_behind_dropout_fails():
    def wrap(model):
        return gp.Setup(DDP(model), loss_fn=lambda m, batch: 1.001 * layers.over_all_rows(m, batch))

    assert (
        verdict(failure(gp.check_parity, **uneven(layers.mean_of_means, dropping, wrap)))[0]
        == "loss"
    )


def test_the_loss_and_the_gradients_must_fit_one_reading():
    def loss_fn(model, batch):
        right, own = layers.over_all_rows(model, batch), layers.mean_of_means(model, batch)
        return right + (own - right).detach()

    arguments = uneven(layers.mean_of_means, wrapper=lambda m: gp.Setup(DDP(m), loss_fn=loss_fn))
    assert verdict(failure(gp.check_parity, **arguments))[0] in ("loss", "grad")


def test_counts_that_differ_at_a_later_step_only():
    def inputs(step, rank):
        return layers.unequal_rows(step, rank * (step == 2))

    with pytest.warns(gp.ParityWarning, match="At step 2"):
        check_mlp(DDP, inputs=inputs, loss_fn=layers.mean_of_means)


def test_a_rank_in_whose_batch_nothing_counts():
    assert caveats(uneven(layers.over_all_rows, world_size=4, steps=1)) == []


def test_per_rank_has_no_such_caveat_and_takes_no_other_reading():
    reference = gp.Reference(batch="per_rank")
    assert caveats(uneven(layers.mean_of_means, reference=reference)) == []
    report = failure(gp.check_parity, **uneven(layers.over_all_rows, reference=reference))
    assert verdict(report)[0] == "loss"


def contrastive(model, x):
    rows = model(x)
    if layers.is_rank():
        rows = torch.cat(differentiable.all_gather(rows.contiguous())).clone()
    scores = (rows[:, None] * rows.tanh()).sum(2)
    return F.cross_entropy(scores, torch.arange(len(rows), device=x.device))


def test_a_contrastive_loss_within_each_micro_batch():
    arguments = on_mlp(DDP, loss_fn=contrastive, accumulate=2)
    assert caveats(arguments | {"reference": gp.Reference(batch="across_ranks")}) == []
    assert caveats(arguments) == ["depends_on_split"]
    assert caveats(arguments | {"accumulate": 1}) == []
    report = failure(gp.check_parity, **arguments, reference=gp.Reference(batch="global"))
    assert verdict(report)[0] == "loss"


def test_buffers_that_act_on_the_loss_and_are_never_pooled():
    assert caveats(on_mlp(fully_shard, models.Centred)) == ["depends_on_split"]
    assert caveats(on_mlp(fully_shard, models.normed_mlp)) == []


def test_float8_scales_are_allowed_for():
    wrapper = lambda model: p.fsdp2(p.float8(model))  # noqa: E731
    assert caveats(on_lm(wrapper, reference=gp.Reference(p.float8), steps=1)) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_in_the_loss_is_allowed_for(dtype):
    assert caveats(on_mlp(DDP, loss_fn=models.under_autocast(models.squared, dtype))) == []


def test_our_own_loss_on_an_output_whose_dim_0_is_not_the_batch():
    builder = partial(nn.LSTM, 16, 8, 2, dropout=0.2, batch_first=True)
    assert caveats(on_mlp(DDP, builder, torch.randn(4, 3, 16), loss_fn=None, steps=1)) == []
