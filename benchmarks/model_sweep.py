"""Checks models that we did not write, under correct set-ups and with a planted fault.

python benchmarks/model_sweep.py [--library timm] [--setups ddp,fsdp2] [--twins one] [--jobs 8]

A set-up's twin doubles one weight's gradient on all ranks. A model that `cannot run` raises an
error of its own, or of torch, under that set-up.
"""

import argparse
import random
import statistics
import sys
import time
import warnings
from collections import Counter, defaultdict
from functools import partial

import common
import tiny_models
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp

# The median relative error of a model's gradients in plain bfloat16, above which a refusal to
# compare them with fp32 ones is right: a tolerance of a few times that would pass a doubled one.
TRULY_NOISY = 0.1

VERDICTS = (
    *("passed", "caveat", "alarm", "truly noisy", "refused", "cannot run"),
    *("twin caught", "twin within noise", "twin missed"),
)
FAULTS = ("alarm", "refused", "twin missed")

BF16 = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
LIKE_FOR_LIKE = gp.Reference(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
QUIET = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # DDP warns of each model that has no unused parameter
ADAMW = partial(torch.optim.AdamW, lr=1e-3)


def ddp(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def fsdp2(model, **options):
    for block in blocks(
        model, Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    ):
        fully_shard(block, **options)
    return fully_shard(model, **options)


def blocks(module, uses):
    """The members of the outermost lists of layers, but for those that share a weight."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        own = list(child.parameters())
        if not is_listed or isinstance(child, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            yield from blocks(child, uses)
        elif own and all(uses[param] == 1 for param in own):
            yield child


SETUPS = {
    "ddp": (ddp, {}),
    "fsdp2": (fsdp2, {}),
    "bf16_like_for_like": (partial(fsdp2, mp_policy=BF16), {"reference": LIKE_FOR_LIKE}),
    "bf16_declared": (partial(fsdp2, mp_policy=BF16), {"precision": torch.bfloat16}),
}


def doubling(wrapper, name):
    def wrap(model):
        wrapped = wrapper(model)

        def backward(loss):
            loss.backward()
            model.get_parameter(name).grad.mul_(2)

        return gp.Setup(wrapped, backward=backward)

    return wrap


def weight_to_spoil(model):
    """The middle one of the matrices that get a gradient. Raises if the model does not train."""
    torch.manual_seed(0)
    plain = model.build()
    model.loss_fn(plain, model.inputs(0, 0)).backward()
    grads = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    if not all(grad.isfinite().all() for grad in grads.values()):
        raise ValueError("its gradients are not finite")
    names = [name for name, grad in grads.items() if grad.dim() > 1 and grad.any()]
    return names[len(names) // 2]


def check(model, wrapper, **rest):
    """The outcome, what the check said, and its report if it has one."""
    try:
        report = gp.check_parity(model.build, wrapper, ADAMW, model.inputs, **rest)
    except gp.ParityError as error:
        first = error.report.findings[0]
        where = f"{first.stage}, step {first.step}, {first.name}, {first.cause}"
        return "failed", f"{where}, {first.error:.2g} against {first.tolerance:.2g}", error.report
    except gp.HealthCheckError as error:
        return "refused", f"{error.name}: {error.reason}", None
    except (
        Exception
    ) as error:  # from the ranks or the plain model, as when it has no bfloat16 kernel
        return "cannot run", f"{type(error).__name__}: {first_line(error)}", None
    said = " ".join(f"{name}: {text}" for name, text in report.caveats.items())
    return "caveat" if said else "passed", said, report


def first_line(error):
    return (str(error).strip().splitlines() or [""])[0][:200]


def error_in_bfloat16(model):
    """Measured on the plain model alone, and so owes nothing to gradparity's own estimate."""
    grads = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        plain, batch = model.build(), model.inputs(0, 0)
        for param in plain.parameters():
            param.data = param.data.to(dtype)
        if isinstance(batch, tuple):  # images and labels
            plain, batch = plain.to(dtype), (batch[0].to(dtype), batch[1])
        model.loss_fn(plain, batch).backward()
        grads.append([param.grad for param in plain.parameters() if param.grad is not None])
    pairs = zip(*grads, strict=True)
    return statistics.median(float((b - a).norm() / a.norm()) for a, b in pairs if a.any())


def judge_twin(outcome, report, weight):
    if report is None:
        return outcome
    if outcome == "failed":
        return "twin caught" if weight in {f.name for f in report.findings} else "alarm"
    stated = [c.resolution for c in report.comparisons if (c.stage, c.name) == ("grad", weight)]
    return "twin within noise" if all(r and r >= 1 for r in stated or [0]) else "twin missed"


def sweep_model(name, library, setups, twins, device, seed=0, steps=2):
    warnings.simplefilter("ignore")
    record = {"library": library, "model": name}
    try:
        model = (tiny_models.image_model if library == "timm" else tiny_models.language_model)(name)
        weight = weight_to_spoil(model)
    except Exception as error:  # whatever a model raises when it is shrunk
        yield record | {"setup": None, "verdict": "not shrunk", "said": first_line(error)}
        return
    twinned = {"all": setups, "one": [random.Random(f"{name} {seed}").choice(setups)], "none": []}
    options = gp.Options(seed=seed, env=QUIET)
    for setup in setups:
        wrapper, rest = SETUPS[setup]
        rest = rest | {"loss_fn": model.loss_fn, "device": device, "options": options}
        started = time.perf_counter()
        outcome, said, _ = check(model, wrapper, steps=steps, **rest)
        verdict = "alarm" if outcome == "failed" else outcome
        if "precision" in rest and said.startswith("too_noisy"):
            error = error_in_bfloat16(model)
            verdict = "truly noisy" if error > TRULY_NOISY else verdict
            said = f"plain bfloat16 is {error:.2g} off. {said}"
        seconds = round(time.perf_counter() - started, 1)
        yield record | {"setup": setup, "verdict": verdict, "said": said, "seconds": seconds}
        if setup in twinned[twins] and outcome in ("passed", "caveat"):
            outcome, said, report = check(model, doubling(wrapper, weight), steps=1, **rest)
            verdict = judge_twin(outcome, report, weight)
            yield record | {"setup": setup, "twin": weight, "verdict": verdict, "said": said}


def read_setups(text):
    if unknown := set(text.split(",")) - SETUPS.keys():
        raise argparse.ArgumentTypeError(f"choose from {', '.join(SETUPS)}, not {unknown.pop()}")
    return text.split(",")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", default="transformers", choices=["transformers", "timm"])
    parser.add_argument("--setups", default=list(SETUPS), type=read_setups)
    parser.add_argument("--twins", default="all", choices=["all", "one", "none"], help="a model")
    parser.add_argument("--steps", type=int, default=2)
    common.add_run_arguments(parser)
    args = parser.parse_args()
    __import__(args.library)  # a missing library is an error, not a model that cannot be shrunk
    names = tiny_models.TIMM if args.library == "timm" else tiny_models.language_model_names()
    given = {
        key: getattr(args, key) for key in ("library", "setups", "twins", "device", "seed", "steps")
    }
    counts, models = defaultdict(Counter), defaultdict(set)
    shuffled = random.Random(0).sample(names, len(names))  # so that any part is a fair one
    for record in common.run_all(partial(sweep_model, **given), shuffled, args):
        verdict, setup = record["verdict"], record["setup"]
        models[setup is not None].add(record["model"])
        if setup is not None:
            counts[setup][verdict] += 1
        if verdict not in ("passed", "twin caught"):
            twin = f", twin of {record['twin']}" if "twin" in record else ""
            print(f"{verdict}: {record['model']}, {setup}{twin}: {record['said']}", flush=True)
    total = sum(counts.values(), Counter())
    common.print_table("set-up", counts | {"**all**": total}, VERDICTS)
    print(
        f"\n{len(models[True])} models were checked, and {len(models[False])} could not be shrunk."
    )
    sys.exit(any(total[verdict] for verdict in FAULTS))


if __name__ == "__main__":
    main()
