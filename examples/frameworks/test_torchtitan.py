"""torchtitan's Llama 3, parallelised by `parallelize_llama`: FSDP2 over tensor parallel."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.functional import cross_entropy

import gradparity as gp

pytestmark = pytest.mark.skipif(not find_spec("torchtitan"), reason="torchtitan is not installed")

DATA_RANKS, ROWS, LENGTH = 2, 2, 16
WORDS = 2048  # the vocabulary of torchtitan's "debugmodel"
BACKEND = "partial_dtensor"  # FSDP2 in torch 2.13 refuses the default, "spmd_types"


def parallelism():
    from torchtitan.config import ParallelismConfig

    return ParallelismConfig(
        data_parallel_shard_degree=DATA_RANKS, tensor_parallel_degree=2, spmd_backend=BACKEND
    )


def build_model():
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3 import model_registry

    config = model_registry("debugmodel").model
    config.layers = config.layers[:2]
    for layer in config.layers:
        layer.attention.rope = replace(layer.attention.rope, max_seq_len=LENGTH)
        # The default, FlexAttention, has no backward on a CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.update_from_config(config=SimpleNamespace(parallelism=parallelism()))
    model = config.build()
    model.init_states()
    return model


def plain_loss(model, batch):
    tokens, labels = batch
    return cross_entropy(model(tokens).flatten(0, 1), labels.flatten())


def parallelize(model, ctx):
    from torchtitan.config import CompileConfig, TrainingConfig
    from torchtitan.distributed import ParallelDims, parallel_dims, utils
    from torchtitan.models.llama3 import parallelize_llama

    parallel_dims.device_type = ctx.device.type  # torchtitan assumes CUDA if it finds no device
    utils.set_spmd_backend(BACKEND)
    parallelize_llama(
        model,
        parallel_dims=ParallelDims.from_config(parallelism(), ctx.world_size),
        training=TrainingConfig(mixed_precision_param="float32"),
        parallelism=parallelism(),
        compile_config=CompileConfig(),
        ac_config=None,
        dump_folder="",
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM


def set_up(model, ctx, token_count=DATA_RANKS * ROWS * LENGTH):
    """torchtitan sums gradients over the ranks, so each divides by the tokens of them all."""
    from torchtitan.components.loss import cross_entropy_loss

    def forward_backward(model, batch):
        tokens, labels = batch
        summed = cross_entropy_loss(model(tokens), labels)
        (summed / token_count).backward()
        return summed / labels.numel()

    parallelize(model, ctx)
    return gp.Setup(model, forward_backward=forward_backward)


def check(wrapper):
    return gp.check_parity(
        build_model,
        wrapper,
        torch.optim.AdamW,
        lambda step, rank: tuple(torch.randint(WORDS, (2, ROWS, LENGTH))),
        loss_fn=plain_loss,
        mesh={"dp_shard": DATA_RANKS, "tp": 2},
        probes=["collectives"],
    )


def test_llama3_trains_like_the_plain_model():
    report = check(set_up)
    groups = {event.ranks for event in report.collectives[0] if event.step is not None}
    assert groups == {(0, 1), (0, 2)}  # both axes are in use


def test_dividing_by_one_ranks_tokens_is_caught():
    with pytest.raises(gp.ParityError) as caught:
        check(partial(set_up, token_count=ROWS * LENGTH))
    first = caught.value.report.findings[0]
    assert (first.stage, first.cause) == ("grad", "scaled")
    assert first.factor == pytest.approx(DATA_RANKS)
