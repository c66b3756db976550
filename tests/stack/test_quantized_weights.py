"""Weights that are tensor subclasses: torchao's int8 and NF4, and ones that nobody has seen."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._pytree import tree_map_only
from torchao.optim import _AdamW
from torchao.prototype import quantized_training as int8
from torchao.quantization import quantize_
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4, to_nf4

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import LIKE_BF16
from catalogue.entries import SGD
from kit.checks import check_mlp, exempted, failure, verdict
from kit.eager import eager
from kit.programs import fails, is_split, passes, program, reconstruct, rows, summed

WEIGHT_ONLY, MIXED = int8.int8_weight_only_quantized_training, int8.Int8MixedPrecisionTrainingConfig


def quantized(config):
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    quantize_(model, config())
    return model


def check(wrapper, config=WEIGHT_ONLY, lr=1e-3, **rest):
    inputs = lambda step, rank: torch.randn(32, 64)  # noqa: E731
    optim = partial(eager(_AdamW), lr=lr)
    return check_mlp(wrapper, partial(quantized, config), inputs, optim=optim, **rest)


def test_int8_weights_under_fsdp2():
    report = check(fully_shard, steps=2)
    assert exempted(report, "other_rounding") == {"0.weight", "2.weight"}, report
    # The reference has the ranks' very codes, though they were rounded at random.
    assert max(c.error for c in report.comparisons if c.stage == "grad") < 1e-6, report
    assert not report.caveats, report


def test_int8_weights_with_a_bfloat16_policy():
    report = check(partial(fully_shard, mp_policy=p.BF16), reference=LIKE_BF16, steps=1)
    assert not report.caveats, report


def test_a_weight_that_only_the_ranks_quantize_is_explained():
    first = failure(check_mlp, partial(quantize_, config=WEIGHT_ONLY())).findings[0]
    assert first.cause == "precision" and "on the ranks only" in first.detail


def lost_on_one_rank(before, exact):
    return before if dist.get_rank() else None


def to_nearest(before, exact):
    return exact()


def stretched(before, exact):
    return before + 1.5 * (exact() - before)


def spoiling(fault):
    """The first update is `-lr` times the gradient's sign, apart from a little decay."""

    def step(model, optimizer):
        weight, grad = model[0].weight.detach().to_local(), model[0].weight.grad.to_local()
        before, lr = weight.dequantize(), float(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if (values := fault(before, lambda: before - lr * grad.sign())) is not None:
            weight.copy_(values if fault is stretched else type(weight).from_float(values))

    return lambda model: gp.Setup(fully_shard(model), step=step)


@pytest.mark.parametrize("fault", [lost_on_one_rank, to_nearest, stretched])
def test_no_fault_hides_in_int8s_rounding(fault):
    report = failure(check, spoiling(fault), lr=3e-4, steps=1)
    assert [(f.stage, f.name) for f in report.findings] == [("update", "0.weight")]


def test_an_int8_update_too_small_to_be_seen_has_a_caveat():
    """About eight codes of each weight move. If none did, the scales alone would show a loss."""
    with pytest.warns(gp.ParityWarning, match="0.weight"):
        assert list(check(fully_shard, lr=1e-6, steps=1).caveats) == ["blunt_update"]


def test_int8_matmuls_under_fsdp2():
    def wrap(model, **config):
        model[0].config = MIXED(**config)
        return fully_shard(model, mp_policy=p.BF16)

    mixed = partial(check, config=partial(MIXED, module_swap=True), reference=LIKE_BF16, steps=2)
    report = mixed(wrap, options=gp.Options(timeout=240))
    assert report.worst.error < 1e-6 and not report.caveats, report
    report = failure(mixed, partial(wrap, grad_weight=False))
    assert verdict(report)[:2] == ("grad", "0.weight"), report


def test_a_wrapped_weight_gets_its_working_copy():
    wrap = partial(fully_shard, mp_policy=p.BF16)
    assert check(wrap, MIXED, reference=LIKE_BF16, steps=1).worst.error < 1e-6


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(to_nf4(torch.randn(256, 16), 16, 16), requires_grad=False)
        self.down, self.up = nn.Linear(16, 4, bias=False), nn.Linear(4, 256, bias=False)

    def forward(self, x):
        return linear_nf4(x, self.base) + self.up(self.down(x))


def test_lora_on_a_sharded_nf4_base():
    def wrap(model, spoiled=False):
        model.base.quantized_data[0] += spoiled
        return fully_shard(model)

    assert check_mlp(wrap, Adapted).worst.error == 0
    report = failure(check_mlp, partial(wrap, spoiled=True), Adapted)
    assert verdict(report)[:2] == ("setup", "base") and verdict(report)[2] != "precision", report


def test_ddps_first_broadcast_quantizes_nf4_again():
    first = failure(check_mlp, DDP, Adapted).findings[0]
    assert first.cause == "precision" and "init_sync=False" in first.detail
    assert check_mlp(partial(DDP, init_sync=False), Adapted).worst.error == 0


class Opaque(torch.Tensor):
    """Does not list its inner tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, **others):
        made = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )
        vars(made).update(stored=values, **others)
        return made

    def whole(self):
        return self.stored

    def store(self, values):
        self.stored.copy_(values)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            inner = {n: op(t, **kwargs) for n, t in vars(args[0]).items() if torch.is_tensor(t)}
            return cls(inner.pop("stored"), **inner)
        result = op(*tree_map_only(cls, cls.whole, args), **kwargs)
        if op._schema.is_mutable and isinstance(args[0], cls):
            args[0].store(result)
            return args[0]
        return result


class Scaled(Opaque):
    """Has an inner tensor of its own shape and dtype, which is not its value."""

    def __tensor_flatten__(self):
        return ["stored", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Scaled(inner["stored"], scale=inner["scale"])

    def whole(self):
        return self.stored * self.scale

    def store(self, values):
        self.stored.copy_(values / self.scale)


class Sealed(Opaque):
    """Gives its values to a matmul alone."""

    def dequantize(self):
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("unsqueeze", "mul", "copy_"):
            raise NotImplementedError(op)
        return super().__torch_dispatch__(op, types, args, kwargs)


def with_weight(make, model=None):
    model = model or models.mlp()
    model[0].weight = nn.Parameter(make(model[0].weight.detach()))
    return model


AVERAGED = p.by_hand(models.squared, p.average)


def test_a_subclass_that_does_not_list_its_tensors(device):
    # Module.to() would leave its inner tensor behind.
    builder = partial(with_weight, lambda values: Opaque(values.to(device)))
    check = partial(check_mlp, builder=builder, optim=SGD)
    assert check(AVERAGED).worst.error == 0
    assert verdict(failure(check, lambda model: None))[::2] == ("grad", "not_reduced")


def test_a_scale_is_part_of_the_value():
    def doubled(model):
        model[0].weight.scale *= 2
        return AVERAGED(model)

    builder = partial(with_weight, lambda values: Scaled(values, scale=torch.ones(())))
    assert check_mlp(AVERAGED, builder, optim=SGD).worst.error == 0
    assert verdict(failure(check_mlp, doubled, builder)) == ("setup", "0.weight", "scaled")


def test_read_params_is_asked_before_anything_is_read():
    def wrap(model, **readers):
        return AVERAGED(with_weight(Sealed, model), **readers)

    with pytest.raises(gp.WorkerError, match=r"Cannot read the values of a Sealed.*read_params"):
        check_mlp(wrap, optim=SGD)
    read = lambda model: {} if dist.get_rank() else {"0.weight": model[0].weight.stored}  # noqa: E731
    assert check_mlp(partial(wrap, read_params=read), optim=SGD).worst.error == 0


def test_int8_weights_in_a_program():
    def train(loss):
        return program(
            build=lambda: (torch.manual_seed(7), quantized(WEIGHT_ONLY))[1],
            # On one rank, FSDP2 cannot gather an int8 weight.
            wrap=lambda model: fully_shard(model) if is_split() else model,
            optim=lambda model: eager(_AdamW)(model.parameters(), lr=1e-3),
            batch=lambda ctx, step: rows(step, 256).view(32, 64).chunk(ctx.world_size)[ctx.rank],
            loss=loss,
        )

    passes(train(reconstruct))
    fails(train(summed), "grad", "scaled", 0)


def shift(model, in_int8=0.003):
    for param in model.parameters():
        param.detach().add_(in_int8 if param.dim() > 1 else 0.003)


def test_a_hook_may_write_to_int8_shards():
    report = check(fully_shard, steps=1, after_step=shift)
    assert ("other_rounding", "after_step") in {(e.kind, e.stage) for e in report.exemptions}


@pytest.mark.parametrize("wrong", [0.0, 0.0028])
def test_a_wrong_hook_does_not_hide_in_the_rounding_of_int8(wrong):
    def wrapper(model):
        return gp.Setup(fully_shard(model), after_step=partial(shift, in_int8=wrong))

    first = failure(check, wrapper, steps=1, after_step=shift).findings[0]
    assert (first.stage, first.name) == ("after_step", "0.weight")


def test_a_wrapper_may_seed_the_ranks_as_the_builder_was_seeded():
    def seeded(model):
        fully_shard(model)
        torch.manual_seed(0)

    assert check(seeded, steps=1, lr=1e-4).passed
