"""What each hook adds to a training step of distilgpt2 under FSDP2.

    python benchmarks/recording.py [--rounds 10] [--batch 2] [--tokens 128]

Each round times one step under each variant, in a rotating order, with the hook's installation
included. A variant's figure is the median of its ratios to the plain step of the same round;
the second plain step shows the noise.
"""

import argparse
import functools
import statistics
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import gradparity as gp

MODEL = "distilbert/distilgpt2"
HOOKS = {
    "record_sharding": gp.record_sharding,
    "record_collectives": lambda model: gp.record_collectives(),
    "record_memory": lambda model: gp.record_memory(),
}
VARIANTS = {
    "plain": [],
    "plain again": [],
    **{name: [hook] for name, hook in HOOKS.items()},
    "all three": list(HOOKS.values()),
}


def time_step(model, optimizer, tokens, hooks):
    dist.barrier()
    start = time.perf_counter()
    with ExitStack() as stack:
        recordings = [stack.enter_context(hook(model)) for hook in hooks]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if tokens.is_cuda:
        torch.cuda.synchronize()
    assert all(recordings)
    return time.perf_counter() - start


def measure(arguments, ctx):
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    for block in model.transformer.h:
        fully_shard(block, mesh=ctx.mesh)
    fully_shard(model, mesh=ctx.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    shape = (arguments.batch, arguments.tokens)
    tokens = torch.randint(model.config.vocab_size, shape, device=ctx.device)
    step = functools.partial(time_step, model, optimizer, tokens)

    step(VARIANTS["all three"])  # warm-up
    names = list(VARIANTS)
    seconds = {name: [] for name in names}
    for _ in range(arguments.rounds):
        for name in names:
            seconds[name].append(step(VARIANTS[name]))
        names.append(names.pop(0))
    return str(ctx.device), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2, help="sequences on each rank")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()

    run = functools.partial(measure, arguments)
    options = gp.Options(timeout=3600)
    device, seconds = gp.run_on_ranks(run, device=arguments.device, options=options)[0]
    plain = seconds.pop("plain")
    print(
        f"torch {torch.__version__}, 2 ranks on {device}, {statistics.median(plain):.3f} s a step"
    )
    for name, times in seconds.items():
        ratios = [each / base for each, base in zip(times, plain, strict=True)]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{name:20} {statistics.median(ratios):.3f}  ({spread})")


if __name__ == "__main__":
    main()
