"""How a check's time and memory grow with the model, as ratios to baselines of the same run.

python benchmarks/size.py [gpt2] [memory] [growth] [billion]
"""

import argparse
import resource
import subprocess
import sys
import time
import warnings
from functools import partial

import common  # noqa: F401
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue.parallel import fsdp2

ADAMW = partial(torch.optim.AdamW, lr=1e-4)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(use_cache=False))


def sharded_gpt2(model):
    for block in model.transformer.h:
        fully_shard(block)
    return fully_shard(model)


def language_loss(model, ids):
    return model(ids, labels=ids).loss


def stack(width, depth):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def train(model, loss_fn, batch, steps):
    optimizer = ADAMW(model.parameters())
    for _ in range(steps):
        loss_fn(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


def time_gpt2():
    ids = torch.randint(50257, (8, 128))
    plain = timed(train, gpt2(), language_loss, ids, 5)
    for name, wrapper in (("DDP", DDP), ("FSDP2", sharded_gpt2)):

        def bare(ctx, wrapper=wrapper):
            return timed(train, wrapper(gpt2()), language_loss, ids.chunk(2)[ctx.rank], 5)

        ranks = max(gp.run_on_ranks(bare, device="cpu", options=gp.Options(timeout=900)))
        check = timed(
            gp.check_parity, gpt2, wrapper, ADAMW, ids, 5, loss_fn=language_loss, device="cpu"
        )
        print(
            f"GPT-2, {name}: check {check:.1f} s ÷ (ranks' steps {ranks:.1f} s + plain steps "
            f"{plain:.1f} s) = {check / (ranks + plain):.2f}"
        )


def one_peak(what, steps):
    """Runs in a process of its own, since a peak cannot be reset."""
    builder, batch = partial(stack, 2048, 16), torch.randn(8, 2048)
    if what == "plain":
        train(builder(), models.squared, batch, steps)
    else:
        wrapper = {"DDP": DDP, "FSDP2": fully_shard}[what]
        gp.check_parity(builder, wrapper, ADAMW, batch, steps, loss_fn=models.squared, device="cpu")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def measure_memory():
    def peak(what, steps):
        command = [sys.executable, __file__, "--peak", what, str(steps)]
        return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    plain = peak("plain", 3)
    for wrapper in ("DDP", "FSDP2"):
        short, long = peak(wrapper, 3), peak(wrapper, 30)
        print(
            f"Caller's peak, 67M parameters, {wrapper}: {short / plain:.2f} × plain training "
            f"({plain // 1024} MiB); 30 steps ÷ 3 steps = {long / short:.2f}"
        )


def time_growth():
    def check(width, depth):
        arguments = partial(stack, width, depth), DDP, ADAMW, torch.randn(8, width)
        return min(timed(gp.check_parity, *arguments, device="cpu") for _ in range(2))

    for what, usual, tenfold in (
        ("parameters (10M to 100M)", (1118, 8), (3536, 8)),
        ("tensors (200 to 2,000)", (16, 100), (16, 1000)),
    ):
        print(f"Ten times the {what}: {check(*tenfold) / check(*usual):.1f} × the time")


def check_a_billion():
    def builder():
        with torch.device("cuda"):
            return models.Transformer(width=2048, depth=20)

    with torch.device("meta"):
        count = sum(p.numel() for p in models.Transformer(width=2048, depth=20).parameters())
    start = time.perf_counter()
    report = gp.check_parity(
        builder, fsdp2, ADAMW, models.tokens, 2, loss_fn=models.next_token, device="cuda"
    )
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / (4 * count)
    print(f"{count / 1e9:.2f}B parameters, FSDP2, 2 steps: {seconds:.0f} s", report, sep="\n")
    print(f"Caller's peak on the GPU: {peak:.1f} × the weights")


PARTS = {
    "gpt2": time_gpt2,
    "memory": measure_memory,
    "growth": time_growth,
    "billion": check_a_billion,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["gpt2", "memory", "growth"])
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.peak:
        one_peak(args.peak[0], int(args.peak[1]))
    for part in () if args.peak else args.parts:
        PARTS[part]()
