"""The smallest wrong factor on all gradients that a check catches, in each precision.

python benchmarks/sensitivity.py [--seeds 3]
"""

import argparse
import warnings
from functools import partial

import common  # noqa: F401
import torch

import gradparity as gp
from catalogue import parallel as p
from catalogue.correct import FSDP2_BF16, LIKE_BF16, PLAIN_ADAM
from catalogue.entries import on_lm

OFFSETS = [digit * 10.0**power for power in range(-1, -8, -1) for digit in (5, 3, 2, 1)]
ALL_BF16 = p.MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
SETUPS = {
    "fp32, FSDP2 on 3 ranks": (lambda model, ctx: p.fsdp2(model), {"world_size": 3}),
    "fp32, tensor parallel": (p.tensor_parallel, {"mesh": p.TP, "optim": PLAIN_ADAM}),
    "bfloat16, like for like, reduced in fp32": (
        lambda model, ctx: FSDP2_BF16(model),
        {"reference": LIKE_BF16},
    ),
    "bfloat16, like for like, reduced in bfloat16": (
        lambda model, ctx: p.fsdp2(model, mp_policy=ALL_BF16),
        {"reference": gp.Reference(param_dtype=torch.bfloat16, reduce_dtype=torch.bfloat16)},
    ),
    "bfloat16 against fp32": (lambda model, ctx: FSDP2_BF16(model), {"precision": torch.bfloat16}),
    "float8, like for like": (
        lambda model, ctx: p.fsdp2(p.float8(model, all_gather=True)),
        {"reference": gp.Reference(p.float8)},
    ),
}


def times(factor, wrapper, loss_fn):
    def forward_backward(model, batch):
        (loss := loss_fn(model, batch)).backward()
        for param in model.parameters():
            param.grad.mul_(factor)
        return loss

    return lambda model, ctx: gp.Setup(wrapper(model, ctx), forward_backward=forward_backward)


def is_caught(wrapper, rest, offset, seed):
    arguments = on_lm(None, steps=1, options=gp.Options(seed=seed), **rest)
    factor = 1 + offset * (-1) ** seed
    try:
        gp.check_parity(
            **arguments | {"dist_wrapper": times(factor, wrapper, arguments["loss_fn"])}
        )
    except gp.ParityError as error:
        return error.report.findings[0].stage == "grad"
    return False


def smallest_caught(caught, seeds):
    """Bisects `OFFSETS` for the last one that is caught under every seed."""
    low, high = 0, len(OFFSETS)
    while low < high:
        middle = (low + high) // 2
        if all(caught(OFFSETS[middle], seed) for seed in range(seeds)):
            low = middle + 1
        else:
            high = middle
    return f"{OFFSETS[low - 1]:.0e}" if low else "none"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = parser.parse_args().seeds
    warnings.simplefilter("ignore")
    print("| set-up | smallest error of the factor that is caught |\n| --- | --- |")
    for name, (wrapper, rest) in SETUPS.items():
        caught = partial(is_caught, wrapper, rest)
        assert not caught(0.0, 0), f"{name} fails with no fault"
        print(f"| {name} | {smallest_caught(caught, seeds)} |", flush=True)
