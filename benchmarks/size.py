"""How a check's time and memory grow with the model on the CPU, as ratios within one run.

python benchmarks/size.py [gpt2] [memory] [growth] [failure]
"""

import argparse
import resource
import subprocess
import sys
import warnings
from functools import partial

import torch
from common import timed
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models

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


class _OffByOnePercent(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.view_as(values)

    @staticmethod
    def backward(ctx, grad):
        return grad * 1.01


def time_failure():
    def distilgpt2():
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)

    def faulty(model):
        layer = model.transformer.h[3].mlp
        layer.register_forward_hook(lambda module, args, output: _OffByOnePercent.apply(output))
        return sharded_gpt2(model)

    def check(wrapper):
        try:
            gp.check_parity(distilgpt2, wrapper, ADAMW, ids, loss_fn=language_loss, device="cpu")
        except gp.ParityError as error:
            print(error.report.origin.detail)

    ids = torch.randint(50257, (4, 64))
    gp.run_on_ranks(lambda ctx: distilgpt2().training, device="cpu")  # pays for the imports
    passing, failing = timed(check, sharded_gpt2), timed(check, faulty)
    print(f"distilgpt2: failure {failing:.1f} s ÷ pass {passing:.1f} s = {failing / passing:.2f}")


def time_growth():
    def check(width, depth):
        arguments = partial(stack, width, depth), DDP, ADAMW, torch.randn(8, width)
        return min(timed(gp.check_parity, *arguments, device="cpu") for _ in range(2))

    for what, usual, tenfold in (
        ("parameters (10M to 100M)", (1118, 8), (3536, 8)),
        ("tensors (200 to 2,000)", (16, 100), (16, 1000)),
    ):
        print(f"Ten times the {what}: {check(*tenfold) / check(*usual):.1f} × the time")


PARTS = {
    "gpt2": time_gpt2,
    "memory": measure_memory,
    "growth": time_growth,
    "failure": time_failure,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.peak:
        one_peak(args.peak[0], int(args.peak[1]))
    for part in () if args.peak else args.parts:
        PARTS[part]()
