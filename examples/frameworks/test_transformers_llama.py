"""A transformers Llama with its own tensor-parallel plan, under FSDP2. Nothing is downloaded."""

from functools import partial

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradparity as gp

transformers = pytest.importorskip("transformers", reason="transformers is not installed")

WORDS = 64
STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}


def build_model():
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def tokens(step, rank):
    ids = torch.randint(WORDS, (2, 16))
    return {"input_ids": ids, "labels": ids}


def check(builder, wrapper, axes=("dp", "tp")):
    mesh = dict.fromkeys(axes, 2)
    return gp.check_parity(
        builder, wrapper, torch.optim.AdamW, tokens, mesh=mesh, probes=["collectives"]
    )


def groups_in_use(report):
    return {event.ranks for event in report.collectives[0] if event.step is not None}


# The model's plan, applied with torch's own functions.


def parallelize(model, ctx, shard_root=True):
    plan = {path: STYLES[style]() for path, style in model.config.base_model_tp_plan.items()}
    parallelize_module(model.model, ctx.mesh["tp"], plan)
    for layer in model.model.layers:
        fully_shard(layer, mesh=ctx.mesh["dp"])
    if shard_root:
        fully_shard(model, mesh=ctx.mesh["dp"])


def test_the_plan_under_fsdp2_trains_like_the_plain_model():
    assert groups_in_use(check(build_model, parallelize)) == {(0, 1), (0, 2)}


def test_sharding_the_layers_but_not_the_root_is_caught():
    with pytest.raises(gp.ParityError) as caught:
        check(build_model, partial(parallelize, shard_root=False))
    assert {finding.name: finding.cause for finding in caught.value.report.findings} == {
        "model.embed_tokens.weight": "not_reduced",
        "model.norm.weight": "not_reduced",
        "lm_head.weight": "not_reduced",
    }


# The same, done by `from_pretrained`, which makes its own mesh: FSDP first, then tensor parallel.


@pytest.fixture
def checkpoint(tmp_path):
    pytest.importorskip("transformers", minversion="5.20")  # 5.17 cannot load onto two axes
    pytest.importorskip("accelerate", reason="sharded loading needs accelerate")
    torch.manual_seed(0)
    build_model().save_pretrained(tmp_path)
    return tmp_path


def load(folder, **arguments):
    return transformers.LlamaForCausalLM.from_pretrained(folder, **arguments).train()


def load_sharded(folder, plain_model):
    from transformers.distributed import DistributedConfig

    return load(folder, distributed_config=DistributedConfig(tp_size=2, fsdp_size=2))


def test_from_pretrained_trains_like_the_plain_model(checkpoint):
    report = check(partial(load, checkpoint), partial(load_sharded, checkpoint))
    assert groups_in_use(report) == {(0, 1), (0, 2)}


def test_splitting_the_data_along_the_wrong_axis_is_caught(checkpoint):
    with pytest.raises(gp.ParityError) as caught:
        check(partial(load, checkpoint), partial(load_sharded, checkpoint), axes=("tp", "dp"))
    first = caught.value.report.findings[0]
    assert (first.stage, first.step) == ("loss", 0)
