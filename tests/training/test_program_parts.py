"""What programs are made of, each with a faulty twin."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import gradparity as gp
from kit.programs import (
    fails,
    is_split,
    join,
    mlp,
    own_part,
    passes,
    program,
    reconstruct,
    rows,
    summed,
    update,
)

pytestmark = pytest.mark.as_program


def device_of(model):
    return next(model.parameters()).device


def mesh_of(model):
    return init_device_mesh(device_of(model).type, (dist.get_world_size(),))


def fsdp1(model, **options):
    return FullyShardedDataParallel(model, device_id=device_of(model), **options)


def fsdp2(model, **options):
    return fully_shard(model, mesh=mesh_of(model), **options)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[2](checkpoint(lambda x: self[1](self[0](x)), x, use_reentrant=False))


def in_bfloat16(loss):
    def autocast(model, batch):
        with torch.autocast(batch.device.type, torch.bfloat16):
            return loss(model, batch)

    return autocast


SET_UPS = {
    "fsdp1": {"wrap": fsdp1},
    "fsdp1_orig_params": {"wrap": partial(fsdp1, use_orig_params=True)},
    "fsdp2": {"wrap": fsdp2},
    "fsdp2_bfloat16": {"wrap": partial(fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16))},
    "compiled": {
        "build": lambda: mlp(nn.GELU(), nn.Dropout()),
        "wrap": lambda model: DDP(torch.compile(model, backend="aot_eager", fullgraph=True)),
    },
    "checkpointed": {"build": lambda: Checkpointed(*mlp())},
    "fused": {"optim": lambda model: torch.optim.AdamW(model.parameters(), fused=True)},
    "zero": {"optim": lambda m: ZeroRedundancyOptimizer(m.parameters(), torch.optim.Adam)},
}


@pytest.mark.parametrize("name", SET_UPS)
def test_set_ups(name):
    passes(program(**SET_UPS[name]))
    assert fails(
        program(**SET_UPS[name], loss=summed), "grad", "scaled", 0
    ).factor == pytest.approx(2, 0.02)


def test_dropout_under_checkpointing_does_not_break_a_compiled_graph():
    def wrap(model):
        model.compile(backend="eager", fullgraph=True)
        return DDP(model)

    passes(program(lambda: Checkpointed(*mlp(nn.Dropout())), wrap))


def test_autocast():
    passes(program(loss=in_bfloat16(reconstruct)))
    fails(program(loss=in_bfloat16(summed)), "grad", "scaled")


def test_tensor_parallel_against_the_plain_program():
    def parallel(model):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(model, mesh_of(model), plan)

    def whole(ctx, step):
        return rows(step)

    def adam(model):
        return torch.optim.Adam(model.parameters(), foreach=False)

    plain = program(wrap=lambda model: model, batch=whole, optim=adam)
    passes(program(wrap=parallel, batch=whole, optim=adam), against=plain)
    fails(program(wrap=parallel, optim=adam), "forward", against=plain)


def test_first_weights_must_be_equal_but_need_not_be_the_references():
    def seeded_apart():
        torch.manual_seed(dist.get_rank() + dist.get_world_size())
        return mlp()

    passes(program(seeded_apart, replicate))
    fails(program(seeded_apart, lambda model: model), "setup", "replicas_differ")


def test_an_optimizer_that_was_made_before_sharding():
    def stale(model):
        optimizer = torch.optim.Adam(model.parameters())
        if is_split():
            fsdp2(model)
        return optimizer

    fails(program(wrap=lambda model: model, optim=stale), "setup", "not_in_optimizer")


def clipped(clip):
    def step(model, optimizer, loss):
        loss.backward()
        clip(model)
        optimizer.step()

    return step


def test_clipping_hides_no_factor():
    step = clipped(lambda model: clip_grad_norm_(model.parameters(), 0.01))
    assert "after_backward" in {c.stage for c in passes(program(wrap=fsdp2, step=step)).comparisons}
    assert fails(program(step=step, loss=summed), "grad", "scaled").factor == pytest.approx(2)
    fails(program(wrap=fsdp1, step=step), "after_backward", step=0)
    passes(program(wrap=fsdp1, step=clipped(lambda model: model.clip_grad_norm_(0.01))))


@pytest.mark.cpu_only
def test_clipping_by_hand_is_a_caveat():
    def by_hand(model):
        norm = torch.cat([param.grad.flatten() for param in model.parameters()]).norm()
        for param in model.parameters():
            param.grad *= 0.01 / norm

    passes(program(step=clipped(by_hand), loss=summed), caveats=["unseen_gradients"])


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_skips_an_update(fused):
    def scaled(unscales):
        scalers = []

        def step(model, optimizer, loss):
            if not scalers:
                scalers.append(torch.amp.GradScaler(loss.device.type))
                loss = loss * float("inf")
            scalers[0].scale(loss).backward()
            if unscales:
                scalers[0].unscale_(optimizer)
                for param in model.parameters():
                    param.grad /= dist.get_world_size()
            scalers[0].step(optimizer)
            scalers[0].update()

        return program(
            step=step, steps=3, optim=lambda m: torch.optim.Adam(m.parameters(), fused=fused)
        )

    assert "skipped at step 0" in " ".join(passes(scaled(False)).notes)
    fails(scaled(True), "grad", "scaled", step=1)


def test_a_scaler_hides_no_nan_of_the_ranks():
    def step(model, optimizer, loss):
        scaler = torch.amp.GradScaler(loss.device.type)
        scaler.scale(loss * (float("nan") if is_split() else 1)).backward()
        scaler.step(optimizer)

    fails(program(step=step), "grad", "non_finite", step=0)


def test_evaluation_between_updates_and_a_moving_average():
    def averaging(decay):
        kept = []

        def between(ctx, model):
            kept[:] = kept or [copy.deepcopy(model.module).requires_grad_(False)]
            for mean, param in zip(kept[0].parameters(), model.parameters(), strict=True):
                mean.data.lerp_(param.data, 1 - decay())
            if ctx.rank == 0:
                with torch.no_grad():
                    kept[0](rows(9).to(ctx.device))

        return program(between=between, steps=3, result=lambda ctx, model: {"average": kept[0]})

    assert "result" in {each.stage for each in passes(averaging(lambda: 0.9)).comparisons}
    fails(averaging(lambda: 0.9 ** dist.get_world_size()), "after_step")


def test_a_result_that_is_one_ranks_own():
    def score(reduces):
        def result(ctx, model):
            with torch.no_grad():
                loss = reconstruct(model, own_part(ctx, 9).to(ctx.device)) / ctx.world_size
            if reduces:
                dist.all_reduce(loss)
            return {"eval": {"loss": loss.item()}, "name": "run"} if ctx.rank == 0 else None

        return program(result=result)

    assert "not compared: name" in " ".join(passes(score(True)).notes)
    assert fails(score(False), "result").name == "eval.loss"


def gan(ctx, wraps_generator=True):
    """The generator's graph is made before the discriminator's update, and used after it."""
    join(ctx)
    torch.manual_seed(0)
    generator, judge = mlp().to(ctx.device), DDP(mlp().to(ctx.device))
    generator = DDP(generator) if wraps_generator else generator
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in (judge, generator)]
    torch.manual_seed(ctx.rank)
    for step in range(2):
        real = own_part(ctx, step).to(ctx.device)
        fake = generator(torch.randn_like(real))
        optimizers[0].zero_grad()
        F.softplus(-judge(real)).mean().backward()
        F.softplus(judge(fake.detach())).mean().backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        F.softplus(-judge(fake)).mean().backward()
        optimizers[1].step()


def test_a_gan():
    assert passes(gan).steps == 4
    fails(partial(gan, wraps_generator=False), "grad", "not_reduced", step=1)


def test_a_frozen_teacher():
    def distil(seed):
        teachers = []

        def loss(model, batch):
            if not teachers:
                torch.manual_seed(seed())
                teachers.append(mlp().to(batch.device).requires_grad_(False))
            with torch.no_grad():
                target = teachers[0](batch)
            return F.mse_loss(model(batch), target)

        return program(loss=loss)

    passes(distil(dist.get_world_size))
    fails(distil(dist.get_rank), "setup", "replicas_differ")


@pytest.mark.cpu_only
def test_a_parameter_outside_any_module():
    def tempered(reduces):
        scale = nn.Parameter(torch.ones(8))

        def step(model, optimizer, loss):
            loss.backward()
            if reduces:
                dist.all_reduce(scale.grad.div_(dist.get_world_size()))
            optimizer.step()

        return program(
            optim=lambda model: torch.optim.Adam([*model.parameters(), scale]),
            loss=lambda model, batch: F.mse_loss(model(batch) * scale, batch),
            step=step,
        )

    passes(tempered(True))
    assert fails(tempered(False), "grad", "replicas_differ").name == "optimizer.param0"


def test_two_optimizers_for_one_backward_and_a_setting_that_differs():
    def with_muon(beta):
        others = []

        def optim(model):
            others.append(torch.optim.Muon([p for p in model.parameters() if p.dim() == 2]))
            vectors = [p for p in model.parameters() if p.dim() == 1]
            return torch.optim.Adam(vectors, betas=(0.9, beta()))

        def step(model, optimizer, loss):
            update(model, optimizer, loss)
            others[0].step()
            others[0].zero_grad()

        return program(optim=optim, step=step)

    passes(with_muon(lambda: 0.99))
    fails(with_muon(lambda: 0.99 ** dist.get_world_size()), "update", "hyperparameter")


@pytest.mark.cpu_only
def test_the_programs_own_optimizer_hooks():
    def optim(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_pre_hook(
            lambda *_: (clip_grad_norm_(model.parameters(), 0.1), None)[1]
        )
        optimizer.register_step_post_hook(
            lambda *_: [p.data.clamp_(-0.2, 0.2) for p in model.parameters()]
        )
        return optimizer

    assert "after_step" in {each.stage for each in passes(program(optim=optim)).comparisons}


class Container(torch.optim.Optimizer):
    def __init__(self, model, holder, lr=0.01):
        params = list(model.parameters())
        self.inner = holder([torch.optim.AdamW(params[:2], lr), torch.optim.SGD(params[2:], 0.1)])
        super().__init__(params, {})

    def step(self):
        for optimizer in self.inner.values() if isinstance(self.inner, dict) else self.inner:
            optimizer.step()


@pytest.mark.parametrize("holder", [list, lambda optimizers: dict(enumerate(optimizers))])
def test_an_optimizer_that_holds_several_others(holder):
    passes(program(optim=lambda model: Container(model, holder)))
    faulty = program(optim=lambda model: Container(model, holder, 0.02 if is_split() else 0.01))
    assert fails(faulty, "update", "scaled").name == "0.weight"


@pytest.mark.parametrize(
    "spoil",
    [lambda adam: adam.state.clear(), lambda adam: adam.param_groups[0].update(betas=(0.5, 0.9))],
    ids=["lost state", "other betas"],
)
def test_no_fault_hides_inside_an_optimizer_that_holds_others(spoil):
    class Spoiled(Container):
        def step(self):
            if is_split():
                spoil(self.inner[0])
            super().step()

    assert fails(program(optim=lambda model: Spoiled(model, list)), "update").step == 1


def test_dropout_in_attention_is_replayed():
    def build():
        return nn.Sequential(
            nn.Unflatten(1, (2, 4)),
            nn.TransformerEncoderLayer(4, 1, 8, batch_first=True),
            nn.Flatten(),
        )

    def in_eval_mode(model):
        return DDP(model).train(not is_split())

    passes(program(build))
    fails(program(build, in_eval_mode), "forward", "training_mode")


def test_batch_norm_hides_no_fault():
    def build():
        return mlp(nn.BatchNorm1d(16), nn.GELU())

    assert "buffer" in {each.stage for each in passes(program(build)).comparisons}
    fails(program(build, loss=summed), "grad", "scaled")


def test_an_evaluation_in_training_mode_hides_no_wrong_statistics():
    def between(ctx, model):
        with torch.no_grad():
            for step in (8, 9):
                model(own_part(ctx, step).to(ctx.device))

    def train(momentum):
        return program(lambda: mlp(nn.BatchNorm1d(16, momentum=momentum())), between=between)

    assert "call model.eval()" in " ".join(passes(train(lambda: 0.1)).notes)
    fails(train(lambda: 0.1 * dist.get_world_size()), "buffer", step=0)


class Tracker(nn.Module):
    def __init__(self, pools, centres=False):
        super().__init__()
        self.pools = pools
        self.centres = centres
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        mean = x.detach().mean(0)
        if self.pools:
            dist.all_reduce(mean.div_(dist.get_world_size()))
        self.mean.lerp_(mean, 0.1)
        return x - self.mean if self.centres else x


def test_a_buffer():
    equal = gp.Options(replicated_buffers=["*.mean"])
    passes(program(lambda: mlp(Tracker(pools=True))), options=equal)
    passes(program(lambda: mlp(Tracker(pools=True, centres=True))))
    fails(program(lambda: mlp(Tracker(pools=False))), "buffer", "replicas_differ", options=equal)


def test_a_buffer_of_each_ranks_own_that_acts_on_the_loss_is_no_clean_pass():
    train = program(lambda: mlp(Tracker(pools=False, centres=True)))
    passes(train, caveats=["depends_on_split"])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.cpu_only
def test_a_counter_of_forwards_follows_the_ranks_calls():
    def in_halves(model, batch):
        parts = batch.chunk(dist.get_world_size())
        return sum(reconstruct(model.module, part) for part in parts) / len(parts)

    def averaged(model, optimizer, loss):
        loss.backward()
        for param in model.parameters():
            dist.all_reduce(param.grad.div_(dist.get_world_size()))
        optimizer.step()

    parts = {"loss": in_halves, "step": averaged}

    def counts_twice():
        counter = Counter()
        if is_split():
            counter.register_forward_hook(lambda module, *_: module.calls.add_(1) and None)
        return mlp(counter)

    passes(program(lambda: mlp(Counter()), **parts))
    fails(program(counts_twice, **parts), "buffer")


class Noise(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        return x + self.size * torch.randn_like(x)


def test_other_randomness_in_forward():
    passes(program(lambda: mlp(Noise(0.1))))
    fails(program(lambda: mlp(Noise(0.1)), loss=summed), "grad", "scaled")
    fails(program(lambda: mlp(Noise(0.1 * dist.get_world_size()))), "forward")


def test_probes_and_a_saved_report(tmp_path):
    report = passes(program(wrap=fsdp2), probes=["collectives", "sharding", "memory"])
    assert {"all_gather", "reduce_scatter"} <= {
        e.kind for e in report.collectives[1] if e.step == 1
    }
    assert report.sharding[0] and report.memory[0] and report.checked["wrapper"] == "FSDP2"
    report.save(tmp_path / "report.html")
    report.save(tmp_path / "report.json")
    assert gp.Report.load(tmp_path / "report.json").comparisons == report.comparisons
