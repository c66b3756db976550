"""What `assert_replicas_equal` costs, against a training step.

    python benchmarks/replicas.py step [--size 1B] [--device cuda]
    python benchmarks/replicas.py bytes

`step` trains a Llama under DDP with AdamW on two ranks. `bytes` gives what a rank receives.
"""

import argparse
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
from gpu import ADAMW, TOKENS, WORDS, language_loss, llama
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp

ROUNDS = 5
MANY_RANKS = 4096


def seconds(work, device):
    times = []
    for _ in range(ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_a_step(ctx, size):
    model = DistributedDataParallel(llama(size, ctx.device))
    optimizer = ADAMW(model.parameters())
    ids = torch.randint(WORDS, TOKENS).chunk(2)[ctx.rank].to(ctx.device)

    def step():
        language_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    def step_alone():
        with model.no_sync():
            step()

    compare = partial(gp.assert_replicas_equal, model, optimizer)
    training = seconds(step, ctx.device)
    comparing = seconds(compare, ctx.device)
    text = f"A step takes {training:.3f} s, and a call {comparing / training:.1%} of that"
    if ctx.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        compare()
        weights = sum(param.nbytes for param in model.parameters())
        share = (torch.cuda.max_memory_allocated() - held) / weights
        text += f", with {share:.2%} of the weights' memory"
    alone = seconds(step_alone, ctx.device)
    return f"{text}. It takes {comparing / alone:.1%} of a step that sends nothing."


def count_bytes(ctx):
    shape = 2, ctx.world_size // 2
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    counts = []
    for layers in (5, 500):
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers))), mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        with gp.record_collectives() as events:
            gp.assert_replicas_equal(model, optimizer)
        counts.append(sum(event.out_bytes for event in events))
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("step", "bytes"))
    parser.add_argument("--size", default="1B")
    parser.add_argument("--device", default="auto")
    given = parser.parse_args()
    if given.what == "step":
        job = partial(time_a_step, size=given.size)
        print(gp.run_on_ranks(job, device=given.device, options=gp.Options(timeout=600))[0])
        return
    print("| Ranks | Bytes with 10 tensors | With 1,000 |\n| --- | --- | --- |")
    for ranks in (2, 4, 8, 16):
        few, many = gp.run_on_ranks(count_bytes, world_size=ranks, device="cpu")[0]
        print(f"| {ranks} | {few:,} | {many:,} |", flush=True)
    print(f"That makes about {many / ranks * MANY_RANKS / 1e6:.1f} MB for {MANY_RANKS:,} ranks.")


if __name__ == "__main__":
    main()
