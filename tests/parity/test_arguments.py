"""A wrong call fails before any rank starts and names the remedy. A right one leaves no trace."""

import os
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.lr_scheduler import ReduceLROnPlateau

import gradparity as gp
from catalogue import models
from catalogue.entries import on_mlp
from kit.checks import check_mlp

X = torch.randn(8, 16)
LOCK = threading.Lock()
GLOBAL = gp.Reference(batch="global")
WRONG = {
    "model for builder": ({"ref_builder": models.mlp()}, TypeError, "returns a fresh one"),
    "builder returns no model": ({"ref_builder": lambda: 3}, TypeError, "must return an nn.Module"),
    "builder needs arguments": ({"ref_builder": nn.Linear}, TypeError, "functools.partial"),
    "lazy model": ({"ref_builder": lambda: nn.LazyLinear(4)}, ValueError, "Run one forward"),
    "too large": (
        {"ref_builder": lambda: nn.Linear(2**21, 2**21, device="meta")},
        ValueError,
        "does not fit.*GiB of CPU memory.*fewer or narrower layers",
    ),
    "module for wrapper": ({"dist_wrapper": models.mlp()}, TypeError, "wraps one on each rank"),
    "wrapper of three": ({"dist_wrapper": lambda a, b, c: a}, TypeError, r"\(model, ctx\)"),
    "optimizer instance": ({"optim": torch.optim.SGD([X])}, TypeError, "Pass the class"),
    "optim returns nothing": ({"optim": lambda params: None}, TypeError, "must give an optimizer"),
    "optim of a model by another name": (
        {"optim": lambda m: torch.optim.SGD(m.parameters())},
        TypeError,
        "name its first parameter `model`",
    ),
    "LBFGS": ({"optim": torch.optim.LBFGS}, TypeError, "another optimizer"),
    "plateau": (
        {"optim": lambda p: (o := torch.optim.SGD(p), ReduceLROnPlateau(o))},
        TypeError,
        "Step it in after_step",
    ),
    "criterion": ({"loss_fn": nn.MSELoss()}, TypeError, "must call the model"),
    "loss of one argument": ({"loss_fn": lambda out: out}, TypeError, r"loss_fn\(model, batch\)"),
    "hook is no function": ({"after_step": 1.0}, TypeError, "after_step must be a function"),
    "indivisible": ({"inputs": X[:7]}, ValueError, "7 rows.*2 data ranks.*multiple of 2"),
    "indivisible micro": ({"inputs": X, "accumulate": 3}, ValueError, "accumulate=3"),
    "unequal rows": ({"inputs": (X, X[:4])}, ValueError, r"Options\(split="),
    "too few": ({"inputs": [X, X]}, ValueError, "only 2 of the 3 batches"),
    "x and y in a list": ({"inputs": [X, X[:, 0].long()]}, ValueError, "tuple.*one batch a step"),
    "text": ({"inputs": "hello"}, TypeError, "inputs must be a batch"),
    "array": ({"inputs": np.ones((8, 16))}, TypeError, "got ndarray"),
    "no steps": ({"steps": 0}, ValueError, "steps must be at least 1"),
    "half a step": ({"steps": 1.5}, TypeError, "whole number"),
    "no micro-batch": ({"accumulate": 0}, ValueError, "accumulate must be at least 1"),
    "no ranks": ({"world_size": 0}, ValueError, "world_size must be at least 1"),
    "unknown axis": ({"mesh": {"xp": 2}}, ValueError, "'xp'.*data_axes"),
    "mesh as a tuple": ({"mesh": (2, 2)}, TypeError, "axis names"),
    "mesh against size": ({"mesh": {"dp": 2}, "world_size": 4}, ValueError, "contradicts"),
    "absent data axis": ({"options": gp.Options(data_axes="x")}, ValueError, "data_axes names"),
    "device": ({"device": "tpu"}, ValueError, "'cpu', 'cuda' or 'auto'"),
    "precision by name": ({"precision": "bf16"}, TypeError, "torch.bfloat16"),
    "integer precision": ({"precision": torch.int8}, TypeError, "floating dtype"),
    "probe": ({"probes": ["time"]}, ValueError, "Unknown probe 'time'"),
    "options as a dict": ({"options": {"seed": 1}}, TypeError, "gradparity.Options"),
    "reference by name": ({"reference": "global"}, TypeError, "gradparity.Reference"),
    "pattern": ({"options": gp.Options(tolerances={"x": 1})}, ValueError, "matches nothing"),
    "split count": (
        {"inputs": X, "options": gp.Options(split=lambda batch, n: [batch])},
        ValueError,
        "asked for 2 parts",
    ),
    "unjoinable": (
        {"inputs": lambda step, rank: X[:, rank:], "reference": GLOBAL},
        ValueError,
        "do not line up",
    ),
    "unpicklable": ({"loss_fn": lambda m, x, lock=LOCK: 0}, TypeError, "loss_fn cannot be pickled"),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("case", WRONG)
def test_wrong_argument(case, tmp_path):
    change, kind, message = WRONG[case]
    started = tmp_path / "started"
    with pytest.raises(kind, match=message):
        gp.check_parity(**on_mlp(lambda model: started.touch()) | change)
    assert not started.exists()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gp.Options(init="apart"), "'same', 'per_rank'"),
        (lambda: gp.Options(waive=["noise"]), "'too_noisy'"),
        (lambda: gp.Options(timeout=0), "seconds above 0"),
        (lambda: gp.Options(seed=-1), "0 or more"),
        (lambda: gp.Options(env={"A": 1}), "strings to strings"),
        (lambda: gp.Options(tolerances={"*": float("nan")}), "relative errors"),
        (lambda: gp.Reference(batch="all"), "'per_rank', 'global'"),
        (lambda: gp.Precision(compute=torch.float8_e4m3fn), r"Reference\(wrapper="),
        (lambda: gp.Setup(DDP), "wrapped nn.Module"),
        (lambda: gp.Setup(nn.ReLU(), grad_scale=1024), "must be a function"),
    ],
)
def test_wrong_option(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_global_reference_refuses_active_dropout():
    with pytest.raises(ValueError, match="active dropout"):
        check_mlp(DDP, models.normed_mlp, reference=GLOBAL)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dist_wrapper": lambda model: (model, None)}, "must return a module"),
        ({"loss_fn": lambda model, x: model(x)}, r"scalar tensor; got shape \(8, 16\)"),
    ],
)
def test_what_only_a_rank_can_find_out(change, message):
    with pytest.raises(gp.WorkerError, match=message):
        gp.check_parity(**on_mlp(DDP) | change)


def global_state():
    cuda = torch.cuda.get_rng_state().tolist() if torch.cuda.is_available() else None
    generators = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
    return generators, cuda, torch.get_default_dtype(), torch.get_num_threads(), dict(os.environ)


@pytest.mark.parametrize("wrapper", [DDP, lambda model: model], ids=["passing", "failing"])
def test_callers_state_is_as_it_was(wrapper):
    def meddling_builder():
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(7)
        os.environ["SET_BY_THE_BUILDER"] = "1"
        return models.normed_mlp()

    before = global_state()
    try:
        check_mlp(wrapper, meddling_builder, lambda step, rank: torch.randn(8, 16).double())
    except gp.ParityError:
        assert wrapper is not DDP
    assert global_state() == before


def test_callers_modes_do_not_reach_the_reference():
    with torch.inference_mode(), torch.autocast("cpu"):
        assert check_mlp(DDP).worst.error == 0


@pytest.mark.cpu_only
def test_checks_in_two_threads_keep_their_random_numbers_apart():
    from concurrent.futures import ThreadPoolExecutor

    def losses(seed):
        return check_mlp(DDP, models.normed_mlp, steps=8, options=gp.Options(seed=seed)).losses

    with ThreadPoolExecutor(2) as pool:
        first, second, again = pool.map(losses, [0, 1, 0])
    assert first == again != second
