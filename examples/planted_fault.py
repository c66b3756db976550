"""The check of fsdp2_distilgpt2.py, with one wrong line that the loss curve would not show."""

import sys

import torch
from fsdp2_distilgpt2 import check, shard
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import gradparity as gp


def shard_with_a_fault(model):
    """One layer's gradients are reduced in bfloat16, which nobody declared."""
    fully_shard(model.transformer.h[3].mlp, mp_policy=MixedPrecisionPolicy(None, torch.bfloat16))
    return shard(model)


if __name__ == "__main__":
    try:
        check(shard_with_a_fault)
    except gp.ParityError as error:
        print(error)
    else:
        sys.exit("The fault was not caught.")
