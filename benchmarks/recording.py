"""What the hooks add to a training step of a model like distilgpt2, under FSDP2.

    python benchmarks/recording.py [--rounds 12] [--batch 2 128] [--device cuda]

Each round times one step under each variant, in a rotating order, with the hooks' installation
included. The real step varies by more than the hooks cost. But they act on calls and never on
values, so their cost is also timed on a copy of the model with the same calls and tiny tensors.
"""

import argparse
import functools
import statistics
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import gradparity as gp

HOOKS = {
    "record_sharding": gp.record_sharding,
    "record_collectives": lambda model: gp.record_collectives(),
    "record_memory": lambda model: gp.record_memory(),
}
VARIANTS = {
    "plain": [],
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


def time_variants(ctx, model, shape, names, rounds):
    """The plain step's median seconds, and the median that each variant adds in its round."""
    for unit in (*model.train().transformer.h, model):
        fully_shard(unit, mesh=ctx.mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    tokens = torch.randint(model.config.vocab_size, shape, device=ctx.device)
    step = functools.partial(time_step, model, optimizer, tokens)
    step(VARIANTS["all three"])  # warm-up
    seconds = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            seconds[name].append(step(VARIANTS[name]))
    plain = torch.tensor(seconds.pop("plain"))
    added = {name: (torch.tensor(times) - plain).tolist() for name, times in seconds.items()}
    return plain.median().item(), {name: statistics.median(more) for name, more in added.items()}


def measure(rounds, batch, ctx):
    with ctx.device:
        real = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False))
        tiny = GPT2LMHeadModel(GPT2Config(n_layer=6, use_cache=False, n_embd=12, vocab_size=64))
    step, direct = time_variants(ctx, real, batch, ["plain", "all three"], rounds)
    _, added = time_variants(ctx, tiny, (2, 4), list(VARIANTS), 2 * rounds)
    return ctx.device, step, direct["all three"], added


def show(device, step, direct, added):
    print(f"torch {torch.__version__}, 2 ranks on {device}, {step:.3f} s a step")
    print(f"all three, on the real step: {direct / step:+.1%}")
    for name, seconds in added.items():
        print(f"{name}, on tiny tensors: {1000 * seconds:.1f} ms, or {seconds / step:.2%} of it")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--batch", type=int, nargs=2, default=[2, 128], help="rows and tokens")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    run = functools.partial(measure, arguments.rounds, arguments.batch)
    show(*gp.run_on_ranks(run, device=arguments.device, options=gp.Options(timeout=3600))[0])
