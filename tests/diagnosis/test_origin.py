"""The origin is the faulty module, and the loss is blamed only if every output is right."""

import gc
import itertools
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

import gradparity as gp
from catalogue import by_hand, models
from catalogue import parallel as p
from catalogue.correct import FSDP2_BF16, LIKE_BF16, PLAIN_ADAM
from catalogue.reported_model_parallel import CP, Decoder, context_parallel, joined, summed
from gradparity._diagnosis.trace import tracing
from gradparity._shards.names import Names
from kit.checks import check_lm, check_mlp, failure

SMALL = partial(models.Transformer, 16, 1)


def after(module, change):
    module.register_forward_hook(lambda module, args, output: change(output))


def bent(tensor):
    return tensor + 0.1 * tensor.square()


def bent_gradient(tensor):
    if (copy := tensor.clone()).requires_grad:
        copy.register_hook(lambda grad: grad + 0.1 * grad.roll(1, -1))
    return copy


def where(report):
    return report.findings[0].stage, report.origin.module


def blames_the_loss(report):
    return "look at the loss" in report.origin.detail


def test_a_wrong_loss_starts_at_the_first_module_that_differs():
    def wrap(model):
        model.layers[0].before_feed.eps = 1e-2
        return p.fsdp2(model)

    assert where(failure(check_lm, wrap, SMALL)) == ("loss", "layers.0.before_feed")


def test_wrong_gradients_may_start_in_a_module_without_parameters():
    def wrap(model):
        model[1].forward = lambda x: F.gelu(x).detach() + (x - x.detach())
        return DDP(model)

    report = failure(check_mlp, wrap)
    assert (report.findings[0].name, report.origin.module) == ("0.weight", "1")


def test_a_hook_on_the_last_module_is_not_the_loss():
    report = failure(check_mlp, lambda model: after(model[2], bent_gradient) or DDP(model))
    assert where(report) == ("grad", "2") and not blames_the_loss(report)


@pytest.mark.parametrize(("change", "stage"), [(bent, "loss"), (bent_gradient, "grad")])
def test_a_later_micro_batch_of_a_later_rank_at_a_later_step(change, stage):
    def wrap(model, ctx):
        calls = itertools.count()
        after(model[1], lambda x: change(x) if (next(calls), ctx.rank) == (3, 1) else x)
        return DDP(model)

    report = failure(check_mlp, wrap, accumulate=2)
    assert (report.findings[0].step, *where(report)) == (1, stage, "1")
    assert stage == "grad" or "micro-batch 1" in report.origin.detail


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(16, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.cell(x, self.cell(x))[1])


def test_a_later_output_of_a_later_call():
    def wrap(model):
        calls = itertools.count()
        after(model.cell, lambda state: (state[0], bent(state[1])) if next(calls) % 2 else state)
        return DDP(model)

    report = failure(check_mlp, wrap, Twice)
    assert where(report) == ("loss", "cell") and "output 1, call 1" in report.origin.detail


def test_rows_that_never_reach_the_model_are_no_place_and_not_the_loss():
    def wrap(model):
        return gp.Setup(DDP(model), loss_fn=lambda model, x: models.squared(model, x[:4]))

    report = failure(check_mlp, wrap)
    assert report.findings[0].cause == "unknown" and "own input differs" in report.origin.detail


@pytest.mark.cpu_only
def test_a_trace_is_freed_with_its_last_reference():
    model = models.mlp()
    with tracing(model, Names(model)) as trace:
        model(torch.randn(4, 16)).sum().backward()
    kept = weakref.ref(trace)
    del trace
    gc.collect()
    assert kept() is None


def test_a_wrapper_that_changes_the_output_is_not_the_loss():
    report = failure(check_mlp, lambda model: after(ddp := DDP(model), bent) or ddp)
    assert where(report) == ("loss", "")


def test_a_module_that_was_never_called_keeps_the_loss_from_blame():
    def wrap(model):
        def loss_fn(model, x):
            return bent(model[2](F.gelu(model[0](x)))).square().mean()

        return gp.Setup(model, loss_fn=loss_fn)

    report = failure(check_mlp, wrap, mesh=p.TP)
    assert not blames_the_loss(report) and "'1' could not be compared" in report.origin.detail


def test_a_fault_that_does_not_come_again_keeps_the_loss_from_blame(tmp_path):
    def wrap(model, ctx):
        if not (mark := tmp_path / str(ctx.rank)).exists():
            mark.touch()
            after(model[0], bent)
        return DDP(model)

    report = failure(check_mlp, wrap)
    assert not blames_the_loss(report) and "another loss" in report.origin.detail


def test_a_fault_within_bfloat16s_rounding_is_still_pointed_at():
    def wrap(model):
        after(model.layers[0].feed, lambda x: x + 0.03 * x.square())
        return FSDP2_BF16(model)

    report = failure(check_lm, wrap, SMALL, reference=LIKE_BF16)
    assert "'layers.0.feed'" in report.origin.detail and not blames_the_loss(report)


@pytest.mark.parametrize("on_both_sides", [False, True])
def test_inside_a_reentrant_checkpoint(on_both_sides):
    def build(model=None):
        layer = (model := model or SMALL()).layers[0]
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=True)
        return model

    def wrap(model):
        after(model.layers[0].attention, bent_gradient)
        return DDP(model if on_both_sides else build(model))

    report = failure(check_lm, wrap, build if on_both_sides else SMALL)
    assert report.origin.module.startswith("layers.0.attention")


def test_compiled_code_is_traced_uncompiled():
    def wrap(model):
        model[1] = nn.Tanh()
        return DDP(torch.compile(model, backend="eager"))

    report = failure(check_mlp, wrap)
    assert where(report) == ("loss", "1") and "compiled" in report.origin.detail


def test_a_fault_of_the_compiler_is_not_put_on_a_module_or_the_loss():
    def backend(graph, inputs):
        return lambda *args: tuple(map(bent, graph(*args)))

    report = failure(check_mlp, lambda model: DDP(torch.compile(model, backend=backend)))
    assert report.origin.module is None and "look at what is compiled" in report.origin.detail


@pytest.mark.parametrize(("change", "stage"), [(bent, "loss"), (bent_gradient, "grad")])
def test_activations_split_along_the_sequence(change, stage):
    arguments = context_parallel()

    def wrap(model):
        after(model.layers[0].feed.up, change if dist.get_rank() else torch.clone)
        return arguments["dist_wrapper"](model)

    report = failure(gp.check_parity, **arguments | {"dist_wrapper": wrap})
    assert where(report) == (stage, "layers.0.feed.up")


def test_activations_split_in_a_zigzag_and_by_heads_at_once():
    def wrap(model, ctx):
        p.tensor_parallel(model, ctx)
        after(model[2], bent)
        rows = [[0, 1, 6, 7], [2, 3, 4, 5]][ctx.mesh["cp"].get_local_rank()]
        return gp.Setup(model, loss_fn=lambda model, x: models.squared(model, x[rows]))

    report = failure(check_mlp, wrap, mesh=CP | p.TP, optim=PLAIN_ADAM)
    assert report.origin.detail == "The first module whose output differs is '2'."


def test_a_fused_projection_and_a_partial_sum_are_not_the_origin():
    def wrap(model, ctx):
        layouts = by_hand.gated_in_parallel(model[0], ctx).layouts
        model[0].down._forward_hooks.clear()
        after(model[0], summed)
        after(model[1], bent)
        return gp.Setup(model, layouts={f"0.{name}": split for name, split in layouts.items()})

    report = failure(check_mlp, wrap, lambda: nn.Sequential(by_hand.Gated(), nn.Tanh()), mesh=p.TP)
    assert where(report) == ("loss", "1")


def test_a_padded_vocabulary_leaves_the_blame_on_the_loss():
    def wrap(model, ctx):
        rows = F.pad(model.head.weight.detach(), (0, 0, 0, 16)).chunk(2)[ctx.rank]
        model.head.weight = nn.Parameter(rows.clone())

        def loss_fn(model, ids):
            return models.next_token(lambda ids: joined(model(ids), -1), ids)

        return gp.Setup(model, loss_fn=loss_fn, layouts={"head.weight": gp.Split("tp", 0)})

    assert blames_the_loss(failure(check_lm, wrap, Decoder, mesh=p.TP))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x / 2, "scaled"),
        (lambda x: x.roll(8, -1), "permuted"),
        (lambda x: x * 0, "missing"),
        (bent, "unknown"),
    ],
)
def test_the_output_at_the_origin_may_show_the_cause(change, cause):
    def wrap(model, ctx):
        style = ColwiseParallel(output_layouts=Shard(-1))
        parallelize_module(model[0], ctx.mesh, style)
        after(model[0], lambda part: change(joined(part, -1)))

    report = failure(check_mlp, wrap, mesh=p.TP, optim=PLAIN_ADAM)
    assert (*where(report), report.findings[0].cause) == ("loss", "0", cause)


def four_layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)))


@pytest.mark.parametrize(
    ("change", "module", "settings"),
    [
        (bent, "2.1", {"infer_shapes": True}),
        (bent_gradient, "0.1", {"schedule": "1F1B", "checkpoint": "always"}),
        (bent_gradient, "2.1", {"schedule": "Interleaved1F1B"}),
        (None, None, {"schedule": "Interleaved1F1B"}),
    ],
)
def test_in_a_pipeline_with_other_micro_batches_than_the_references(change, module, settings):
    criterion = F.mse_loss if change else F.l1_loss

    def wrap(model, ctx):
        if change:
            after(model.get_submodule(module), change)
        return gp.pipelined(None, criterion, micro_batches=4, **settings)(model, ctx)

    report = failure(
        check_mlp,
        wrap,
        four_layers,
        lambda step, rank: tuple(torch.randn(2, 8, 16)),
        loss_fn=lambda model, batch: F.mse_loss(model(batch[0]), batch[1]),
        mesh={"pp": 2},
    )
    assert report.origin.module == module and blames_the_loss(report) == (change is None)


@pytest.mark.parametrize(("change", "stage"), [(bent, "loss"), (bent_gradient, "grad")])
def test_the_search_costs_one_perturbed_pass_and_only_on_the_rank_that_is_off(change, stage):
    passes = []

    def loss_fn(model, x):
        passes.append(bool(model[0]._forward_hooks))
        return models.squared(model, x)

    def wrap(model, ctx):
        after(model[1], change if ctx.rank == 2 else torch.clone)
        return gp.Setup(DDP(model), loss_fn=models.squared)

    assert where(failure(check_mlp, wrap, loss_fn=loss_fn, world_size=3)) == (stage, "1")
    assert sum(passes) == 3 + 1
