"""Measures the error and the traffic of `fp8_compress_hook` on a pretrained language model.

Each rank takes its own lines of text. The hook's gradients are compared with those of plain DDP,
and its bytes are those that `record_collectives` sees. Exits with 1 if a limit is passed.
"""

import argparse
import statistics
import sys
from functools import partial
from pydoc_data.topics import topics

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradparity as gp

ROWS, LENGTH = 2, 64
ERROR_LIMIT, OVERHEAD_LIMIT = 0.06, 0.02
OPTIONS = gp.Options(
    timeout=900, env={"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
)


def token_batches(name, ranks):
    """English prose that every Python has: the reference manual's page on assignment."""
    needed = ranks * ROWS * LENGTH
    text = " ".join(topics["assignment"].split())
    ids = AutoTokenizer.from_pretrained(name)(text, truncation=True, max_length=needed).input_ids
    return torch.tensor(ids).reshape(ranks, ROWS, LENGTH)


def gradients(ddp, ids):
    ddp.zero_grad()
    ddp(input_ids=ids, labels=ids).loss.backward()
    return {name: param.grad for name, param in ddp.module.named_parameters()}


def measure(name, batches, ctx):
    model = AutoModelForCausalLM.from_pretrained(name).to(ctx.device).eval()
    ddp, ids = DistributedDataParallel(model), batches[ctx.rank].to(ctx.device)
    exact = gradients(ddp, ids)
    ddp.register_comm_hook(None, gp.fp8_compress_hook)
    with gp.record_collectives() as events:
        rounded = gradients(ddp, ids)
    errors = {key: float((rounded[key] - grad).norm() / grad.norm()) for key, grad in exact.items()}
    elements = sum(grad.numel() for grad in exact.values())
    sizes = [
        sum(event.out_bytes for event in events if event.kind == kind)
        for kind in ("all_to_all", "all_gather")
    ]
    return errors, max(sizes) / elements - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3, 4])
    arguments = parser.parse_args()
    print(f"{arguments.model}, torch {torch.__version__}\n")
    print("| Ranks | Tensors | Median error | Worst error | Worst tensor | Overhead |")
    print("| --- | --- | --- | --- | --- | --- |")
    is_within_limits = True
    for ranks in arguments.ranks:
        job = partial(measure, arguments.model, token_batches(arguments.model, ranks))
        errors, overhead = gp.run_on_ranks(job, world_size=ranks, options=OPTIONS)[0]
        worst = max(errors, key=errors.get)
        print(
            f"| {ranks} | {len(errors)} | {statistics.median(errors.values()):.3f} "
            f"| {errors[worst]:.3f} | `{worst}` | {overhead:.4%} |"
        )
        is_within_limits &= all(error < ERROR_LIMIT for error in errors.values())
        is_within_limits &= 0 <= overhead < OVERHEAD_LIMIT
    return 0 if is_within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
