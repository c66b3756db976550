"""Training loops as people write them, and the seams of `Setup`."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import FP16_LOSS
from catalogue.entries import ADAM, SGD
from kit.checks import check_lm, check_mlp, compared, failure, has_note, verdict

X, Y = torch.randn(2, 24, 16, generator=torch.Generator().manual_seed(0))


@dataclasses.dataclass(frozen=True)
class Pair:
    x: torch.Tensor
    y: torch.Tensor


def distance(model, batch):
    x, y = dataclasses.astuple(batch) if isinstance(batch, Pair) else batch
    return (model(x) - y).square().mean()


FORMS = {
    "tensor": (lambda: X[:8], models.squared, "one global batch"),
    "tuple": (lambda: (X[:8], Y[:8]), distance, "one global batch"),
    "mapping": (lambda: {"input": X[:8]}, None, "one global batch"),
    "dataclass": (lambda: Pair(X[:8], Y[:8]), distance, "one global batch"),
    "list": (lambda: list(X.split(8)), models.squared, "a list of global batches"),
    "loader": (lambda: DataLoader(TensorDataset(X, Y), 8), distance, "a DataLoader"),
    "generator": (lambda: (x for x in X.split(8)), models.squared, "a generator"),
    "function": (lambda: lambda step, rank: X[8 * step :][4 * rank :][:4], None, "(step, rank)"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_inputs(form):
    make, loss_fn, description = FORMS[form]
    report = check_mlp(DDP, inputs=make(), loss_fn=loss_fn)
    assert description in report.inputs
    assert len(report.losses) == 3


def test_each_rank_gets_its_rows_of_each_steps_batch():
    def loss_fn(model, x):
        return model(x).sum() * 1e-9 + (x[:, 0] * torch.arange(4, device=x.device)).sum()

    batches = list(X.split(8))
    report = check_mlp(DDP, inputs=batches, loss_fn=loss_fn)
    want = [(batch[:, 0] * torch.arange(4).repeat(2)).sum().item() / 2 for batch in batches]
    assert report.losses == pytest.approx(want, abs=1e-5)


def test_inputs_function_is_called_once_for_each_data_rank():
    calls = []

    def inputs(step, rank):
        calls.append((step, rank))
        return torch.randn(4, 16)

    check_mlp(
        p.tensor_parallel, inputs=inputs, mesh=p.TP, steps=2, optim=partial(SGD, foreach=False)
    )
    assert calls == [(0, 0), (1, 0)]


def test_split_for_batches_whose_dim_0_is_not_the_batch():
    options = gp.Options(split=lambda batch, n: batch.chunk(n, 1))
    reference = gp.Reference(batch="global")
    report = check_mlp(
        DDP, inputs=X.view(3, 8, 16), options=options, accumulate=2, reference=reference
    )
    assert "Options.split" in report.inputs


def test_axes_of_other_names():
    report = check_mlp(DDP, mesh={"node": 2}, options=gp.Options(data_axes=["node"]))
    assert report.mesh == {"node": 2}


WRAPPERS = {"ddp": DDP, "replicate": replicate, "fsdp1": p.fsdp1, "fsdp2": fully_shard}


@pytest.mark.parametrize("kind", WRAPPERS)
def test_accumulation_syncs_once_or_each_time(kind):
    def reductions(each):
        options = gp.Options(sync_each_micro_batch=each)
        report = check_mlp(WRAPPERS[kind], accumulate=4, options=options, probes=["collectives"])
        return sum("reduce" in event.kind and event.step == 2 for event in report.collectives[0])

    assert (reductions(False), reductions(True)) == (1, 4)


def test_parameter_groups_from_the_plain_models_attributes():
    def groups(model):
        return ADAM(
            [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
        )

    assert check_mlp(DDP, optim=groups).worst.error == 0


def test_parameter_groups_by_a_name_that_ddp_changes_fail():
    def groups(model):
        named = list(model.named_parameters())
        return ADAM([{"params": [t], "lr": 0.1 if n == "2.bias" else 0.01} for n, t in named])

    assert verdict(failure(check_mlp, DDP, optim=groups)) == ("update", "2.bias", "scaled")


def test_trainable_parameters_that_no_optimizer_holds():
    report = check_mlp(DDP, optim=lambda params: ADAM(params[2:]))
    assert len(compared(report, "grad")) == 4


class Alternating(models.Branches):
    """Each parameter has a gradient at every other step."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.spare(x) if self.calls % 2 else self.used(x)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_both_ways(set_to_none):
    wrapper = partial(DDP, find_unused_parameters=True)
    report = check_mlp(wrapper, Alternating, options=gp.Options(set_to_none=set_to_none))
    last = [c.name for c in report.comparisons if (c.stage, c.step) == ("grad", 2)]
    assert ("used.weight" in last) != set_to_none


def test_zeroing_on_the_ranks_only_lets_momentum_move_an_unused_weight():
    def wrap(model):
        ddp = DDP(model, find_unused_parameters=True)
        return gp.Setup(ddp, after_step=lambda model: model.zero_grad(set_to_none=False))

    report = failure(check_mlp, wrap, Alternating)
    assert (report.findings[0].step, *verdict(report)) == (
        1,
        "update",
        "spare.weight",
        "unexpected",
    )


def test_hooks_get_a_context_on_both_sides():
    seen = []

    def hook(model, ctx):
        seen.append((ctx.step, ctx.mesh, type(ctx.optimizer)))
        assert ctx.mesh is None or ctx.mesh.size() == ctx.world_size == 2
        ctx.optimizer.param_groups[0]["lr"] /= 1 + ctx.step

    check_mlp(DDP, after_step=hook)
    assert seen == [(step, None, torch.optim.Adam) for step in range(3)]


def test_fsdp1_clips_through_its_own_method():
    def wrap(model, ctx):
        return gp.Setup(p.fsdp1(model, ctx), after_backward=lambda m: m.clip_grad_norm_(0.05))

    assert not has_note(check_lm(wrap, after_backward=p.clip), "never clipped")


@pytest.mark.cpu_only
def test_clipping_a_tensor_so_large_that_its_fp32_norm_is_biased():
    builder = partial(torch.nn.Linear, 16, 400_000, bias=False)
    report = check_mlp(fully_shard, builder, after_backward=partial(p.clip, limit=1e-5), steps=1)
    error = max(c.error for c in report.comparisons if c.stage == "after_backward")
    sample = torch.randn(400_000 * 16)
    is_biased = abs(sample.norm().item() / sample.double().norm().item() - 1) > 1e-5  # not in 2.16
    assert (error > 2e-6) == is_biased


def test_grad_scaler_skips_steps_that_overflow():
    wrap = p.with_scaler(FP16_LOSS, init_scale=2.0**23)
    report = check_lm(wrap, loss_fn=FP16_LOSS, steps=8)
    assert has_note(report, "skipped at step 0")
    assert 0 not in {c.step for c in report.comparisons if c.stage == "grad"}
    assert 7 in {c.step for c in report.comparisons if c.stage == "grad"}


def test_stepping_on_overflowed_gradients_fails():
    def wrap(model, ctx):
        setup = p.with_scaler(FP16_LOSS, init_scale=2.0**30)(model, ctx)
        return dataclasses.replace(setup, step=None)

    report = failure(check_lm, wrap, loss_fn=FP16_LOSS)
    assert verdict(report)[::2] == ("update", "non_finite")


def test_step_that_says_it_skipped_must_not_move_anything():
    def skipping_first(really):
        def wrap(model):
            calls = []

            def step(model, optimizer):
                calls.append(None)
                if len(calls) > 1 or not really:
                    optimizer.step()
                return len(calls) > 1

            return gp.Setup(DDP(model), step=step)

        return wrap

    assert has_note(check_mlp(skipping_first(True)), "skipped at step 0")
    report = failure(check_mlp, skipping_first(False))
    assert verdict(report)[::2] == ("update", "unexpected")
    assert has_note(report, "Setup(step=...)", "after_backward")


def master_weights(model, divisor=2):
    """bfloat16 weights in the model, fp32 weights and gradients beside it."""
    masters = {name: param.detach().clone() for name, param in model.named_parameters()}

    def forward_backward(model, x):
        (loss := models.squared(model, x.bfloat16())).backward()
        for name, param in model.named_parameters():
            masters[name].grad = param.grad.float() / divisor
            dist.all_reduce(masters[name].grad)
        return loss

    def step(model, optimizer):
        optimizer.step()
        model.load_state_dict(masters)

    return gp.Setup(
        model.bfloat16(),
        optimizer=ADAM(masters.values()),
        forward_backward=forward_backward,
        step=step,
        read_params=lambda model: masters,
        read_grads=lambda model: {name: master.grad for name, master in masters.items()},
    )


def test_master_weights_through_the_readers():
    reference = gp.Reference(param_dtype=torch.bfloat16)
    assert check_mlp(master_weights, reference=reference).worst.error == 0
    report = failure(check_mlp, partial(master_weights, divisor=2.001), reference=reference)
    assert verdict(report) == ("grad", "0.weight", "scaled")


def test_like_for_like_reference_keeps_named_weights_in_fp32():
    def wrap(model):
        fully_shard(model.embed, mp_policy=p.MixedPrecisionPolicy(output_dtype=torch.bfloat16))
        return fully_shard(model, mp_policy=p.BF16)

    def builder():
        model = models.Transformer(depth=1)
        model.embed.register_forward_hook(lambda module, args, out: out.bfloat16())
        return model

    reference = gp.Reference(param_dtype=torch.bfloat16, keep_dtype="embed.*")
    assert check_lm(wrap, builder, reference=reference).worst.error == 0
    report = failure(check_lm, wrap, builder, reference=gp.Reference(param_dtype=torch.bfloat16))
    assert verdict(report)[:2] == ("grad", "embed.weight")


def test_weights_kept_in_a_declared_lower_precision():
    precision = gp.Precision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    report = check_lm(lambda model: DDP(model.bfloat16()), precision=precision, optim=SGD)
    assert report.sharpness.best < 0.05


def hidden(wrapper):
    return lambda model: gp.Setup(wrapper(model), read_grads=lambda model: None)


def test_gradients_that_cannot_be_seen_are_judged_by_the_update():
    report = check_lm(hidden(DDP), world_size=3, after_backward=p.clip)
    assert "could not be seen" in report.caveats["unseen_gradients"]
    assert not compared(report, "grad")
    report = failure(check_lm, hidden(p.mean_times(1.01)), optim=SGD)
    assert verdict(report) == ("update", "embed.weight", "scaled")


def test_a_precision_widens_only_its_own_stage():
    def wrap(model):
        return gp.Setup(DDP(model), optimizer=ADAM(model.parameters(), lr=1.001e-2))

    assert verdict(failure(check_mlp, wrap, precision=torch.bfloat16))[::2] == ("update", "scaled")
    precision = gp.Precision(optimizer=torch.bfloat16)
    assert verdict(failure(check_mlp, p.mean_times(1.001), precision=precision))[0] == "grad"


def test_own_tolerances_apply_by_name():
    wrapper = p.mean_times(1.001)
    assert check_mlp(wrapper, options=gp.Options(tolerances={"*": 2e-3})).worst.tolerance == 2e-3
    report = failure(check_mlp, wrapper, options=gp.Options(tolerances={"0.*": 2e-3}))
    assert [finding.name for finding in report.findings] == ["2.weight", "2.bias"]


def test_own_backward_runs_for_each_micro_batch():
    def times(factor):
        return lambda model: gp.Setup(DDP(model), backward=lambda loss: (factor * loss).backward())

    assert check_mlp(times(1), accumulate=2).worst.ratio < 1
    first = failure(check_mlp, times(8), accumulate=2).findings[0]
    assert (first.stage, first.cause, first.factor) == ("grad", "scaled", pytest.approx(8))
    with pytest.raises(TypeError, match="only one of them"):
        gp.Setup(models.mlp(), backward=print, forward_backward=print)
