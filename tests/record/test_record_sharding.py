import pytest
import torch
from torch.distributed.fsdp import ShardingStrategy
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

import gradparity as gp
from kit.models import fsdp1, fsdp2, seeded_net, train


def record(model, ctx, **options):
    with gp.record_sharding(model) as events:
        train(model, ctx, **options)
    return events


def record_every_strategy(ctx):
    recordings = {
        (strategy, manual): record(
            fsdp1(
                seeded_net(ctx), ctx, manual=manual, sharding_strategy=ShardingStrategy[strategy]
            ),
            ctx,
        )
        for strategy in ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD")
        for manual in (False, True)
    }
    recordings["default"] = record(fsdp2(seeded_net(ctx), ctx), ctx)
    recordings["kept"] = record(fsdp2(seeded_net(ctx), ctx, reshard_after_forward=False), ctx)
    recordings["no input grad"] = record(fsdp2(seeded_net(ctx), ctx), ctx, input_grad=False)
    prefetching = fsdp1(seeded_net(ctx), ctx, forward_prefetch=True, use_orig_params=True)
    recordings["prefetching"] = record(prefetching, ctx, steps=2)

    tied = [seeded_net(ctx), seeded_net(ctx)]
    for model in tied:
        model.first = torch.nn.Linear(8, 3, device=ctx.device)
        model.first.weight = model.head.weight
        model.register_parameter("late", model.head.bias)
    recordings["tied"] = [record(fsdp1(tied[0], ctx), ctx), record(fsdp2(tied[1], ctx), ctx)]

    watched, other = fsdp2(seeded_net(ctx), ctx), fsdp2(seeded_net(ctx), ctx)
    with gp.record_sharding(watched, on_event=(heard := []).append) as outer:
        train(other, ctx)
        inner = record(watched, ctx)
        train(watched, ctx)
    recordings["nested"] = outer, inner, heard
    return recordings


@pytest.fixture(scope="module")
def recordings():
    return gp.run_on_ranks(record_every_strategy)[0]


def test_the_order_of_full_sharding(recordings):
    assert [(e.phase, e.kind, e.module, e.prefetch) for e in recordings["default"]] == [
        ("forward", "unshard", "", False),
        ("forward", "unshard", "blocks.0", False),
        ("forward", "reshard", "blocks.0", False),
        ("forward", "unshard", "blocks.1", False),
        ("forward", "reshard", "blocks.1", False),
        ("backward", "unshard", "blocks.1", True),
        ("backward", "unshard", "blocks.0", True),
        ("backward", "reshard", "blocks.1", False),
        ("backward", "reshard", "blocks.0", False),
        ("backward", "reshard", "", False),
    ]


def test_units_name_their_parameters_as_the_plain_model_does(recordings):
    owned = {event.module: event.params for event in recordings["FULL_SHARD", True]}
    assert owned[""] == ("head.weight", "head.bias")
    assert owned["blocks.1"] == ("blocks.1.gain", "blocks.1.linear.weight", "blocks.1.linear.bias")


def test_a_tied_parameter_has_its_first_name(recordings):
    for events in recordings["tied"]:
        assert events[0].params == ("late", "head.weight", "first.bias")


@pytest.mark.parametrize("manual", [False, True])
def test_fsdp1_equals_its_fsdp2_counterpart(recordings, manual):
    gp.assert_same_order(recordings["FULL_SHARD", manual], recordings["default"])
    gp.assert_same_order(recordings["SHARD_GRAD_OP", manual], recordings["kept"])
    assert recordings["FULL_SHARD", manual] == recordings["default"]


def test_the_two_strategies_differ_and_the_diff_shows_where(recordings):
    with pytest.raises(AssertionError, match="first differ at event 2") as failure:
        gp.assert_same_order(recordings["kept"], recordings["default"])
    assert "- forward: reshard blocks.0" in str(failure.value)


def test_fsdp2_frees_a_unit_whose_input_needs_no_gradient_after_the_root(recordings):
    assert [event.module for event in recordings["no input grad"][-2:]] == ["", "blocks.0"]


def test_no_shard_has_no_events(recordings):
    assert recordings["NO_SHARD", False] == []


def test_forward_prefetch_shows_from_the_second_step(recordings):
    unshards = [e for e in recordings["prefetching"] if (e.kind, e.phase) == ("unshard", "forward")]
    assert [event.prefetch for event in unshards] == [False] * 4 + [True] * 2


def test_hooks_nest_and_ignore_other_models(recordings):
    outer, inner, heard = recordings["nested"]
    assert inner == recordings["default"]
    assert outer == heard == inner * 2


def test_an_exception_undoes_the_hook():
    before = dict(vars(FSDPParamGroup))
    with pytest.raises(KeyError), gp.record_sharding(torch.nn.Identity()):
        assert vars(FSDPParamGroup) != before
        raise KeyError
    assert vars(FSDPParamGroup) == before


def test_a_moved_method_is_a_clear_error_and_leaves_nothing_patched(monkeypatch):
    monkeypatch.delattr(FSDPParamGroup, "reshard")
    before = dict(vars(FSDPParamGroup))
    with (
        pytest.raises(RuntimeError, match=r"FSDPParamGroup\.reshard is not where it was"),
        gp.record_sharding(torch.nn.Identity()),
    ):
        pass
    assert vars(FSDPParamGroup) == before
