"""torchao's float8 training under FSDP2: emulated on the CPU, with real float8 matmuls on a GPU.

The reference has the same float8 layers, so no precision is declared and the bounds stay tight.
"""

from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torchao.float8 import (
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

import gradparity as gp
from catalogue.entries import ADAM
from catalogue.parallel import float8
from kit.checks import failure

VOCABULARY = 32


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 16)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, width=32, depth=2, dtype=torch.float32, tied=False, frozen=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.blocks[0].requires_grad_(not frozen)
        self.to(dtype)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def tokens(step, rank):
    return torch.randint(VOCABULARY, (2, 16))  # Float8 matmuls need multiples of 16 throughout.


def vectors(step, rank):
    return torch.randn(16, 32)


def float8_fsdp2(model, ctx, *, all_gather=True, units=Block, **options):
    model = float8(model, all_gather, ctx.device)
    options.setdefault("mesh", ctx.mesh)
    for unit in [module for module in model.modules() if isinstance(module, units)]:
        fully_shard(unit, **options)
    return fully_shard(model, **options)


def with_precomputed_scales(model, ctx):
    refresh = precompute_float8_dynamic_scale_for_fsdp
    return gp.Setup(float8_fsdp2(model, ctx), after_step=refresh)


def check(wrapper, build=Transformer, inputs=tokens, **options):
    options.setdefault("reference", gp.Reference(wrapper=float8))
    options.setdefault("steps", 2)
    return gp.check_parity(build, wrapper, ADAM, inputs, **options)


def check_compiled(wrapper, blocks, backend, *args):
    """Inductor fuses roundings away, so the reference is compiled in the same way."""

    def compiled_alike(model):
        for module in float8(model).modules():
            if isinstance(module, blocks):
                module.compile(backend=backend, fullgraph=True)

    torch.compiler.reset()  # The reference compiles in this process, which all tests share.
    wrapper = gp.compiled(wrapper, forward=blocks, backend=backend, fullgraph=True)
    check(wrapper, *args, reference=gp.Reference(compiled_alike), options=gp.Options(timeout=600))


def first_finding(*args, **options):
    return failure(check, *args, **options).findings[0]


WRAPPERS = {
    "plain_all_gather": partial(float8_fsdp2, all_gather=False),
    "float8_all_gather": float8_fsdp2,
    "precomputed_scales": with_precomputed_scales,
}


def transformer_cases():
    backends, dtypes = [None, "aot_eager", "inductor"], ["float32", "bfloat16"]
    for case in product(WRAPPERS, backends, dtypes, ["trained", "frozen"]):
        is_quick = case[1] is None or case in [
            ("plain_all_gather", "aot_eager", "float32", "trained"),
            ("precomputed_scales", "aot_eager", "bfloat16", "frozen"),
        ]
        yield pytest.param(*case, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("gathering", "backend", "dtype", "first_block"), list(transformer_cases())
)
def test_transformer(gathering, backend, dtype, first_block):
    tied, frozen = gathering == "plain_all_gather", first_block == "frozen"
    build = partial(
        Transformer, depth=1 + frozen, dtype=getattr(torch, dtype), tied=tied, frozen=frozen
    )
    if backend:
        check_compiled(WRAPPERS[gathering], Block, backend, build)
    else:
        check(WRAPPERS[gathering], build)


def test_a_gradient_that_is_off_by_a_hundredth_is_caught():
    def divide_wrongly(model, ctx):
        block = float8_fsdp2(model, ctx).blocks[1]
        block.set_gradient_divide_factor(2.02)
        block.set_force_sum_reduction_for_comms(True)

    first = first_finding(divide_wrongly)
    assert (first.stage, first.name, first.cause) == ("grad", "blocks.1.norm1.weight", "scaled")


@pytest.mark.parametrize("all_gather", [False, True])
def test_one_module(all_gather):
    check(partial(float8_fsdp2, all_gather=all_gather), partial(nn.Linear, 32, 32), vectors)


@pytest.mark.slow
def test_one_module_under_inductor():
    def build():
        return nn.Sequential(nn.Linear(32, 32))

    check_compiled(float8_fsdp2, nn.Sequential, "inductor", build, vectors)


def three_linears():
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 64), nn.Linear(64, 32))


@pytest.mark.parametrize("all_gather", [False, True])
def test_several_modules(all_gather):
    check(partial(float8_fsdp2, all_gather=all_gather, units=nn.Linear), three_linears, vectors)


@pytest.mark.parametrize("all_gather", [False, True])
def test_bfloat16_against_fp32_master_weights(all_gather):
    dtypes = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    # A float8 all-gather casts the linear weights straight from fp32.
    linears = [f"*{name}.weight" for name in ("qkv", "out", "up", "down", "head")]
    check(
        partial(float8_fsdp2, all_gather=all_gather, mp_policy=MixedPrecisionPolicy(**dtypes)),
        reference=gp.Reference(wrapper=float8, keep_dtype=linears if all_gather else (), **dtypes),
    )


def test_the_weights_subclass_survives_sharding_and_training():
    def assert_subclass(model):
        for name, param in model.named_parameters():
            is_float8 = isinstance(param.to_local(), WeightWithDynamicFloat8CastTensor)
            assert is_float8 == (param.ndim == 2 and name != "embed.weight"), name

    check(lambda model, ctx: gp.Setup(float8_fsdp2(model, ctx), after_step=assert_subclass))


def assert_one_byte_a_weight(report):
    sizes = gp.expected_all_gather_bytes(Transformer(), 2, Block, float8=True)
    blocks = {name: size for name, size in sizes.items() if name}  # The root stays gathered.
    for events in report.collectives:
        gp.assert_collectives(events, "all_gather", phase="forward", out_bytes=sizes)
        gp.assert_collectives(events, "all_gather", phase="backward", out_bytes=blocks)


def test_all_gather_carries_one_byte_a_weight():
    assert_one_byte_a_weight(check(float8_fsdp2, probes=["collectives"]))


def test_an_all_gather_left_in_fp32_is_caught():
    report = check(WRAPPERS["plain_all_gather"], probes=["collectives"])
    with pytest.raises(AssertionError, match="Expected out_bytes"):
        assert_one_byte_a_weight(report)


def test_the_amax_all_reduce_stays_inside_its_sub_mesh():
    def train_on_the_first_half(ctx):
        with gp.record_collectives() as events:
            if ctx.rank < 2:
                model = float8_fsdp2(Transformer().to(ctx.device), ctx, mesh=ctx.mesh["shard"])
                model(tokens(0, ctx.rank).to(ctx.device)).sum().backward()
                precompute_float8_dynamic_scale_for_fsdp(model)
        return events

    first, second, *idle = gp.run_on_ranks(train_on_the_first_half, mesh={"dp": 2, "shard": 2})
    for events in (first, second):
        gp.assert_collectives(events, "all_reduce", op="max", ranks=[0, 1])
    assert idle == [[], []]


@pytest.mark.parametrize("all_gather", [False, True])
@pytest.mark.slow
def test_peak_memory(all_gather):
    build = partial(Transformer, width=768, depth=3)
    wrapper = partial(float8_fsdp2, all_gather=all_gather)
    built_on_cpu = gp.Options(move_model=False)
    report = check(wrapper, build, steps=2, probes=["memory"], options=built_on_cpu)
    on_cpu = report.environment["device"] == "cpu"
    budget = partial(
        gp.expected_fsdp_memory, build(), 2, Block, activation_bytes=2**23, built_on_device=on_cpu
    )
    for events in report.memory:
        gp.assert_memory_within(events, budget(float8=all_gather))
    if not all_gather:  # The budget is tight enough to tell the two apart.
        with pytest.raises(AssertionError, match="forward of step 1"):
            gp.assert_memory_within(report.memory[0], budget(float8=True))
