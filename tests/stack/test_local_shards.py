"""Plain shards, experts, scalers and quantized tensors, each with a faulty twin."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import by_hand, models
from catalogue import parallel as p
from catalogue.correct import FP16_LOSS
from kit.checks import check_lm, check_mlp, compared, failure, verdict


def test_a_fused_weight_in_plain_shards():
    report = check_mlp(by_hand.gated_in_parallel, by_hand.Gated, mesh=p.TP)
    assert report.checked["parameters"].startswith("2 of 2 sharded")


def test_a_padded_vocabulary():
    check = partial(
        check_lm, builder=partial(nn.Embedding, models.WORDS, 8), loss_fn=models.squared, mesh=p.TP
    )
    assert compared(check(by_hand.padded_vocabulary), "update") == ["weight"]
    assert verdict(failure(check, partial(by_hand.padded_vocabulary, masks=False)))[0] == "loss"


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("layouts", "message"),
    [
        ({"0.weight": gp.Split("tp", 0)}, "names no axis"),
        ({"0.bias": gp.Split("dp", 1)}, "does not fit 0.bias"),
        ({"nothing": gp.Split("dp", 0)}, "matches nothing"),
        ({"0.weight": ("dp", 0)}, "must map name patterns"),
    ],
)
def test_a_wrong_layout_is_named(layouts, message):
    with pytest.raises(gp.WorkerError, match=message):
        check_mlp(lambda model: gp.Setup(model, layouts=layouts))


def test_a_scaler_unscales_before_the_shared_hook():
    def wrap(model, ctx, **own):
        return gp.Setup(DDP(model), scaler=torch.amp.GradScaler(ctx.device.type, 1024), **own)

    check = partial(check_lm, loss_fn=FP16_LOSS, after_backward=p.clip)
    assert compared(check(wrap), "after_backward")
    report = failure(check, partial(wrap, after_backward=p.clip))
    assert verdict(report)[::2] == ("after_backward", "scaled")
    assert "unscale_" in str(report)
