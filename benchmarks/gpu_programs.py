"""What `check_training` costs on a GPU, against running the program on two ranks and then on one.

python benchmarks/gpu_programs.py [0.1B] [1B]

The program trains a Llama under FSDP2 in bfloat16. Bare runs start from the same fork server as a
check does, so neither pays for the imports.
"""

import argparse
import time
import warnings
from functools import partial

import torch
import torch.distributed as dist
from common import timed
from gpu import (
    ADAMW,
    REFERENCES,
    STEPS,
    TOKENS,
    WORDS,
    faulty,
    language_loss,
    llama,
    peaks,
    sharded,
)

import gradparity as gp

MORE_STEPS = 8


def train(ctx, size, ids, wrapper=sharded, steps=STEPS):
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    torch.manual_seed(0)
    model = llama(size)
    model = wrapper(model) if ctx.world_size > 1 else sharded(model)
    optimizer = ADAMW(model.parameters())
    for batch in ids[:steps]:
        language_loss(model, batch.chunk(ctx.world_size)[ctx.rank].cuda()).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()


def bare_seconds(program):
    return sum(timed(gp.run_on_ranks, program, world_size=n, device="cuda") for n in (2, 1))


def check(program):
    """The seconds, the report, and the peaks of memory."""
    with peaks() as peak:
        start = time.perf_counter()
        try:
            report = gp.check_training(program, device="cuda")
        except gp.ParityError as error:
            report = error.report
        seconds = time.perf_counter() - start
    return seconds, report, peak


def widest_tolerances(report):
    widest = {}
    for each in report.comparisons:
        if each.stage in ("grad", "update"):
            widest[each.stage] = max(widest.get(each.stage, 0.0), each.tolerance)
    return ", ".join(f"{stage} {tolerance:.2g}" for stage, tolerance in widest.items())


def time_llama(size):
    ids = torch.randint(WORDS, (MORE_STEPS, *TOKENS))
    program = partial(train, size=size, ids=ids)
    weights = sum(param.nbytes for param in llama(size, "meta").parameters())
    bare = bare_seconds(program)
    print(f"Llama, {weights / 4e9:.2f}B parameters: two ranks and then one take {bare:.1f} s.")
    runs = {
        "a pass": program,
        "a failure": partial(program, wrapper=faulty),
        f"{MORE_STEPS} updates": partial(program, steps=MORE_STEPS),
    }
    for name, run in runs.items():
        seconds, report, peak = check(run)
        assert report.passed == (name != "a failure"), report
        found = f"at {report.origin.module}" if report.origin else widest_tolerances(report)
        print(
            f"  {name}: {seconds:.1f} s = {seconds / bare:.2f} x; {found}; caveats "
            f"{list(report.caveats)}. Peak ÷ weights: GPU {peak['GPU'] / weights:.1f}, "
            f"host {peak['host'] / weights:.1f}",
            flush=True,
        )
    like_for_like = gp.check_parity(
        partial(llama, size),
        sharded,
        ADAMW,
        ids[0],
        STEPS,
        loss_fn=language_loss,
        device="cuda",
        **REFERENCES["like for like"],
    )
    print(f"  check_parity, like for like: {widest_tolerances(like_for_like)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["0.1B", "1B"])
    sizes = parser.parse_args().sizes
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    warnings.simplefilter("ignore")
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}")
    # These pay for the imports.
    warm_up = partial(train, size="0.1B", ids=torch.randint(WORDS, (1, *TOKENS)))
    gp.check_training(warm_up, device="cuda")
    bare_seconds(warm_up)
    for size in sizes:
        time_llama(size)
