"""Times a step of a model like distilgpt2 under DDP on the GPU, with each communication hook.

    python benchmarks/comm_hooks.py [--rounds 12]

Ranks that share a GPU talk through sockets, which favours a hook that sends less. One rank sends
nothing, and so shows what a hook costs where the network is free.
"""

import argparse
import statistics
from functools import partial

import torch
from common import timed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import gradparity as gp

BATCH = (16, 1024)
WARM_UP = 3  # DDP cuts its buckets anew after the first step.
HOOKS = {
    "plain DDP": None,
    "bf16_compress_hook": bf16_compress_hook,
    "fp8_compress_hook": gp.fp8_compress_hook,
}


def stepper(hook, device):
    with device:
        model = DistributedDataParallel(GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False)))
    if hook is not None:
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(50257, BATCH, device=device)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return step


def median_seconds(rounds, ctx):
    steps = [stepper(hook, ctx.device) for hook in HOOKS.values()]
    seconds = [[timed(step) for step in steps] for _ in range(WARM_UP + rounds)]
    return [statistics.median(own) for own in zip(*seconds[WARM_UP:], strict=True)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    job = partial(median_seconds, parser.parse_args().rounds)
    print(f"| Ranks | {' | '.join(HOOKS)} |\n|" + " --- |" * (len(HOOKS) + 1))
    for ranks in (1, 2):
        plain, *others = gp.run_on_ranks(job, world_size=ranks, device="cuda")[0]
        ratios = " | ".join(f"{seconds / plain:.2f} x" for seconds in others)
        print(f"| {ranks} | {1000 * plain:.0f} ms | {ratios} |", flush=True)
