"""Sweeps the tensor-parallel plans of transformers, with and without accumulation.

To cover another architecture, add its model type. A known fault is a strict expected failure, so
the sweep also says when it has been mended.
"""

from functools import partial

import pytest
import torch

import gradparity as gp

transformers = pytest.importorskip("transformers", minversion="5.20")
pytest.importorskip("accelerate", reason="sharded loading needs accelerate")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "apertus")

SUMMED_AGAIN = "replicated_with_grad_allreduce sums the accumulated gradient at each micro-batch"
NOT_IN_THE_PLAN = "the plan omits a replicated parameter, whose gradient is then never summed"
KNOWN_FAULTS = {
    ("qwen3", 2): SUMMED_AGAIN,
    ("gemma3_text", 2): SUMMED_AGAIN,
    ("apertus", 1): NOT_IN_THE_PLAN,
    ("apertus", 2): NOT_IN_THE_PLAN,
}


def cases():
    for case in ((name, accumulate) for name in MODEL_TYPES for accumulate in (1, 2)):
        marks = []
        if case in KNOWN_FAULTS:
            reason = KNOWN_FAULTS[case]
            marks.append(pytest.mark.xfail(reason=reason, raises=gp.ParityError, strict=True))
        yield pytest.param(*case, marks=marks)


def load(folder, **arguments):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **arguments).train()


def load_in_parallel(folder, plain_model):
    from transformers.distributed import DistributedConfig

    return load(folder, distributed_config=DistributedConfig(tp_size=2))


@pytest.mark.parametrize(("model_type", "accumulate"), list(cases()))
def test_the_plan_trains_like_the_plain_model(model_type, accumulate, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    ids = torch.randint(1, SIZES["vocab_size"], (4, 12))
    gp.check_parity(
        partial(load, tmp_path),
        partial(load_in_parallel, tmp_path),
        partial(torch.optim.AdamW, foreach=False),
        {"input_ids": ids, "labels": ids},
        steps=2,
        accumulate=accumulate,
        mesh={"tp": 2},
    )
