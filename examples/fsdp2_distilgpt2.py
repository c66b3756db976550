"""Checks that distilgpt2 trains under FSDP2 exactly as it does in one process."""

from functools import partial
from pydoc_data.topics import topics

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

import gradparity as gp

NAME = "distilbert/distilgpt2"
STEPS, ROWS, TOKENS = 3, 4, 32


def build():
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    return AutoModelForCausalLM.from_pretrained(NAME, use_cache=False).train()


def shard(model):
    for block in model.transformer.h:
        fully_shard(block)
    return fully_shard(model)


def batches():
    """The chapter of Python's manual on its execution model, which comes with Python."""
    tokenizer, length = AutoTokenizer.from_pretrained(NAME), STEPS * ROWS * TOKENS
    ids = tokenizer(topics["execmodel"], truncation=True, max_length=length)["input_ids"]
    steps = torch.tensor(ids).view(STEPS, ROWS, TOKENS)
    return [{"input_ids": rows, "labels": rows} for rows in steps]


def check(wrapper):
    return gp.check_parity(build, wrapper, partial(torch.optim.AdamW, lr=5e-5), batches(), STEPS)


if __name__ == "__main__":
    print(check(shard))
