"""Checks models that we did not write, under correct set-ups and with a planted fault.

python benchmarks/model_sweep.py [--library timm] [--setups ddp,fsdp2] [--twin-share 0.2] [--jobs 8]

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
from dataclasses import replace
from functools import partial

import common
import tiny_models
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from catalogue.as_program import check_as_program
from catalogue.models import under_autocast
from catalogue.parallel import BF16

# The median relative error of a model's gradients in plain bfloat16, above which a refusal to
# compare them with fp32 ones is right: a tolerance of a few times that would pass a doubled one.
TRULY_NOISY = 0.1

VERDICTS = (
    *("passed", "caveat", "alarm", "truly noisy", "refused", "cannot run"),
    *("twin caught", "twin within noise", "twin missed"),
)
FAULTS = ("alarm", "refused", "twin missed")

LIKE_FOR_LIKE = gp.Reference(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
# DDP warns of each model that has no unused parameter.
QUIET = {"TORCH_CPP_LOG_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error"}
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


SETUPS = ("ddp", "fsdp2", "bf16_like_for_like", "bf16_declared")


def arguments_for(setup, model, has_batch_norm):
    """torch's batch norm refuses bfloat16 weights beside fp32 statistics, so it needs more."""
    wrapper = {"ddp": ddp, "fsdp2": fsdp2}.get(setup, partial(fsdp2, mp_policy=BF16))
    arguments = {"ref_builder": model.build, "dist_wrapper": lambda m: gp.Setup(wrapper(m))}
    if setup == "bf16_like_for_like":
        arguments["reference"] = LIKE_FOR_LIKE
        if has_batch_norm:
            arguments["ref_builder"] = lambda: with_bfloat16_statistics(model.build())
    elif setup == "bf16_declared":
        arguments["precision"] = torch.bfloat16
        if has_batch_norm:
            loss_fn = under_autocast(model.loss_fn, torch.bfloat16)
            arguments["dist_wrapper"] = lambda m: gp.Setup(fsdp2(m), loss_fn=loss_fn)
    return arguments | {"optim": ADAMW, "inputs": model.inputs, "loss_fn": model.loss_fn}


def batch_norms(module):
    return [m for m in module.modules() if getattr(m, "running_mean", None) is not None]


def with_bfloat16_statistics(module):
    for norm in batch_norms(module):
        norm.running_mean, norm.running_var = (
            norm.running_mean.bfloat16(),
            norm.running_var.bfloat16(),
        )
    return module


def doubling(wrapper, name):
    def wrap(model):
        def backward(loss):
            loss.backward()
            model.get_parameter(name).grad.mul_(2)

        return replace(wrapper(model), backward=backward)

    return wrap


def weight_to_spoil(model, plain):
    """The middle one of the matrices that get a gradient. Raises if the model does not train."""
    model.loss_fn(plain, model.inputs(0, 0)).backward()
    grads = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    if not all(grad.isfinite().all() for grad in grads.values()):
        raise ValueError("its gradients are not finite")
    names = [name for name, grad in grads.items() if grad.dim() > 1 and grad.any()]
    return names[len(names) // 2]


def check(programs, **arguments):
    """The outcome, what the check said, and its report if it has one."""
    try:
        report = check_as_program(**arguments) if programs else gp.check_parity(**arguments)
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
        plain, loss_fn = model.build(), model.loss_fn
        if dtype == torch.bfloat16 and batch_norms(plain):
            loss_fn = under_autocast(loss_fn, dtype)
        else:
            for param in plain.parameters():
                param.data = param.data.to(dtype)
        batch = model.inputs(0, 0)
        if isinstance(batch, tuple) and not batch_norms(plain):  # images and their labels
            batch = batch[0].to(dtype), batch[1]
        loss_fn(plain, batch).backward()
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


def sweep_model(
    name, earlier, library, setups, twin_share, device, seed=0, steps=2, programs=False
):
    """With no `twin_share` each set-up has a twin. Else that share of the models has one."""
    warnings.simplefilter("ignore")
    rng, record = random.Random(f"{name} {seed}"), {"library": library, "model": name}
    twinned = setups if twin_share is None else [rng.choice(setups)] * (rng.random() < twin_share)
    verdicts = {(each["setup"], "twin" in each): each["verdict"] for each in earlier}
    if (None, False) in verdicts:
        return
    try:
        model = (tiny_models.image_model if library == "timm" else tiny_models.language_model)(name)
        torch.manual_seed(0)
        plain = model.build()
        weight = weight_to_spoil(model, plain)
    except Exception as error:  # whatever a model raises when it is shrunk
        yield record | {"setup": None, "verdict": "not shrunk", "said": first_line(error)}
        return
    for setup in setups:
        arguments = arguments_for(setup, model, bool(batch_norms(plain)))
        arguments |= {"device": device, "options": gp.Options(seed=seed, env=QUIET)}
        arguments["programs"] = programs
        if (setup, False) not in verdicts:
            result = judge_setup(model, arguments, steps)
            verdicts[setup, False] = result["verdict"]
            yield record | {"setup": setup} | result
        has_passed = verdicts[setup, False] in ("passed", "caveat")
        if setup in twinned and has_passed and (setup, True) not in verdicts:
            arguments["dist_wrapper"] = doubling(arguments["dist_wrapper"], weight)
            outcome, said, report = check(**arguments, steps=1)
            verdict = judge_twin(outcome, report, weight)
            yield record | {"setup": setup, "twin": weight, "verdict": verdict, "said": said}


def judge_setup(model, arguments, steps):
    started = time.perf_counter()
    outcome, said, _ = check(**arguments, steps=steps)
    verdict = "alarm" if outcome == "failed" else outcome
    if "precision" in arguments and said.startswith("too_noisy"):
        error = error_in_bfloat16(model)
        verdict = "truly noisy" if error > TRULY_NOISY else verdict
        said = f"plain bfloat16 is {error:.2g} off. {said}"
    return {"verdict": verdict, "said": said, "seconds": round(time.perf_counter() - started, 1)}


def read_setups(text):
    if unknown := set(text.split(",")) - set(SETUPS):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(SETUPS)}, not {unknown.pop()}")
    return text.split(",")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", default="transformers", choices=["transformers", "timm"])
    parser.add_argument("--setups", default=list(SETUPS), type=read_setups)
    parser.add_argument(
        "--twin-share",
        type=float,
        help="of the models get one twin; by default each set-up has one",
    )
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--programs", action="store_true", help="through check_training")
    common.add_run_arguments(parser)
    args = parser.parse_args()
    __import__(args.library)  # a missing library is an error, not a model that cannot be shrunk
    names = list(tiny_models.TIMM) if args.library == "timm" else tiny_models.language_model_names()
    given = {
        key: getattr(args, key)
        for key in ("library", "setups", "twin_share", "device", "seed", "steps", "programs")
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
