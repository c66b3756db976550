"""Ranks that are kept from one check to the next must not change a verdict."""

import importlib
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from gradparity._launch.local import stop_kept_ranks
from kit.processes import is_gone, wait_until

KEEP = gp.Options(reuse_ranks=True)
SCALE = 1
WARMED = []


@pytest.fixture(autouse=True)
def no_ranks_before_or_after():
    # The first check of a process imports more, after which its ranks are not kept.
    for wrapper in (DistributedDataParallel, fully_shard):
        if wrapper not in WARMED:
            WARMED.append(wrapper)
            check(wrapper, options=None)
    stop_kept_ranks()
    yield
    stop_kept_ranks()


def pids(then=lambda: None):
    return gp.run_on_ranks(lambda ctx: (then(), os.getpid())[1], options=KEEP)


def check(wrapper, **more):
    def build():
        return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))

    return gp.check_parity(
        build, wrapper, torch.optim.AdamW, torch.randn(8, 4), **{"options": KEEP} | more
    )


def scale():
    return SCALE


def test_checks_share_their_ranks_until_one_fails(monkeypatch, tmp_path):
    def sign_in(model):
        (tmp_path / str(dist.get_rank())).write_text(str(os.getpid()))
        return DistributedDataParallel(model)

    check(sign_in)
    first = [int((tmp_path / name).read_text()) for name in "01"]
    fresh = check(fully_shard, options=gp.Options(reuse_ranks=False))
    monkeypatch.setenv("GRADPARITY_REUSE_RANKS", "1")
    for wrapper in (DistributedDataParallel, fully_shard):
        kept = check(wrapper, options=None)
    assert pids() == first and (kept.notes, kept.caveats) == (fresh.notes, fresh.caveats)
    with pytest.raises(gp.ParityError, match="not_reduced"):
        check(lambda model: model)
    assert all(map(is_gone, first)) and set(pids()).isdisjoint(first)


def test_kept_ranks_take_the_callers_present_state(monkeypatch):
    def look():
        return scale(), os.getenv("COLOUR"), torch.backends.cudnn.benchmark

    def spoil():
        os.environ["COLOUR"], torch.backends.cudnn.benchmark = "blue", True

    first = pids(lambda: look() and spoil())
    assert gp.run_on_ranks(lambda ctx: look(), options=KEEP) == [(1, None, False)] * 2
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert gp.run_on_ranks(lambda ctx: look()[0], options=KEEP) == [2, 2] and pids() == first


def patch_a_new_import():
    import wave

    wave.open = lambda *arguments: None


LEFTOVERS = {
    "method": lambda: setattr(nn.GELU, "forward", nn.ReLU.forward),
    "inherited method": lambda: setattr(nn.Linear, "train", lambda self, mode=True: self),
    "function": lambda: setattr(nn.functional, "gelu", torch.relu),
    "new import": patch_a_new_import,
    "new value": lambda: setattr(torch, "left_behind", 1),
    "value of a class": lambda: setattr(nn.Module, "call_super_init", True),
    "value of the user's": lambda: scale.__globals__.update(SCALE=scale() + 1),
    "table": lambda: torch.utils.data._utils.collate.default_collate_fn_map.pop(int),
    "kernel": lambda: torch.library.define("left::behind", "() -> ()"),
    "hook": lambda: nn.modules.module.register_module_forward_hook(lambda *_: None),
    "mode": lambda: torch.set_grad_enabled(False),
    "thread": lambda: threading.Thread(target=threading.Event().wait).start(),
    "group": lambda: dist.destroy_process_group(),
    "compiled": lambda: torch.compile(torch.neg, backend="eager")(torch.ones(1)),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", LEFTOVERS)
def test_a_leftover_retires_the_ranks(name):
    assert set(pids(LEFTOVERS[name])).isdisjoint(pids())


@pytest.mark.cpu_only
def test_a_tests_patch_does_not_outlive_the_test(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "scale", lambda: 5)
        assert gp.run_on_ranks(ask_scale, options=KEEP) == [5, 5]
    assert gp.run_on_ranks(ask_scale, options=KEEP) == [1, 1]


def ask_scale(ctx):
    return scale()


def test_a_failure_that_only_kept_ranks_have_is_no_verdict():
    first = pids()

    def wrap(model):
        return model if os.getpid() in first else DistributedDataParallel(model)

    assert pids() == first
    assert check(wrap).passed and all(map(is_gone, first))


@pytest.mark.parametrize("is_imported_before", [False, True])
def test_state_that_a_wrapper_left_in_a_module_cannot_pass_the_next(
    tmp_path, monkeypatch, is_imported_before
):
    name = f"parallel_state_{is_imported_before}"
    (tmp_path / f"{name}.py").write_text("GROUPS = {}")
    monkeypatch.syspath_prepend(tmp_path)
    early = importlib.import_module(name) if is_imported_before else None

    def wrap(model, initialises):
        groups = (early or importlib.import_module(name)).GROUPS
        if initialises:
            groups["dp"] = dist.group.WORLD
        return DistributedDataParallel(model) if groups else model

    check(lambda model: wrap(model, initialises=True))
    with pytest.raises(gp.ParityError, match="not_reduced"):
        check(lambda model: wrap(model, initialises=False))


@pytest.mark.cpu_only
def test_a_kept_rank_that_has_died():
    first = pids()
    os.kill(first[1], signal.SIGKILL)
    wait_until(lambda: is_gone(first[1]))
    assert set(pids()).isdisjoint(first)
