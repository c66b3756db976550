"""The plugin, through real runs of pytest."""

import inspect

import pytest

from gradparity import _pytest_plugin as plugin
from kit.processes import run_python, write

pytestmark = pytest.mark.cpu_only

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "GRADPARITY_DEVICE": "", "GRADPARITY_REQUIRE_GPU": ""}


def run_pytest(folder, source, *arguments):
    write(folder / "pytest.ini", "[pytest]")
    write(folder / "some-tests" / "test_it.py", source)
    return run_python("-m", "pytest", *arguments, cwd=folder, env=NO_GPU)


def test_other_projects_pay_nothing(tmp_path):
    source = """
        import sys, psutil

        def test_plain(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("grad" + "parity")
            assert "torch" not in sys.modules and not psutil.Process().children()
        """
    code, output = run_pytest(tmp_path, source)
    assert code == 0 and "gradparity:" not in output, output


def test_the_fork_servers_are_warmed_before_the_tests_import_torch(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    source = """
        import sys, psutil, gradparity

        def test_warm():
            assert "torch" not in sys.modules and len(psutil.Process().children()) == 2
        """
    code, output = run_pytest(tmp_path, source)
    assert code == 0, output


@pytest.mark.parametrize("imports", ["torch", "torch, gradparity"])
def test_a_suite_that_blocks_sockets_still_runs(tmp_path, imports):
    conftest = """
        import socket

        def blocked(*arguments):
            raise RuntimeError("No sockets in this suite.")

        socket.socketpair = blocked
        """
    write(tmp_path / "conftest.py", conftest)
    code, output = run_pytest(tmp_path, f"import {imports}\ndef test_nothing(): pass")
    assert code == 0, output


def test_the_hooks_suit_pluggy_1_0():
    """It knows no `wrapper=True`, and would crash every run of pytest."""
    hooks = [
        vars(member).get("pytest_impl", {})
        for owner in (plugin._Warmer, plugin._Recorder)
        for member in vars(owner).values()
        if inspect.isgeneratorfunction(member)
    ]
    assert hooks and all(hook["hookwrapper"] and not hook["wrapper"] for hook in hooks)


def test_caveats_are_counted_and_named_under_xdist(tmp_path):
    source = """
        from types import SimpleNamespace

        import pytest
        from gradparity._listeners import announce

        @pytest.mark.parametrize("names", ["", "blunt_update", "blunt_update unseen_loss"])
        def test_it(names):
            announce(SimpleNamespace(passed=True, caveats=dict.fromkeys(names.split(), "Why.")))
        """
    _, output = run_pytest(tmp_path, source, "-n", "2")
    assert "held in 3 of 3 checks; 2 passed with caveats (blunt_update, unseen_loss)" in output


def test_a_run_under_xdist_with_importlib_mode(tmp_path):
    source = """
        import unittest, pytest, torch
        import gradparity as gp
        from torch.nn.parallel import DistributedDataParallel as DDP

        class Model(torch.nn.Linear):
            def __init__(self):
                super().__init__(4, 4)

        def check(wrapper, **more):
            gp.check_parity(Model, wrapper, torch.optim.AdamW, torch.randn(8, 4), **more)

        @pytest.mark.parametrize("name", ["a/b", "a:b"])
        def test_right(name):
            check(DDP)

        def test_wrong():
            check(lambda model, ctx: print("hello from", ctx.rank))

        class Plain(unittest.TestCase):
            def test_on_a_gpu(self):
                check(DDP, device="cuda")
        """
    options = ["-n", "2", "--import-mode=importlib", "--gradparity-reports", "out/reports"]
    _, output = run_pytest(tmp_path, source, *options)
    assert "1 failed, 2 passed, 1 skipped" in output, output
    assert "gradparity: parity held in 2 of 3 checks; 1 test skipped for want of a GPU" in output
    assert "[rank 1] hello from 1" in output.partition("Captured stdout call")[2]
    suffixes = sorted(path.suffix for path in (tmp_path / "out" / "reports").iterdir())
    assert suffixes == [".html"] * 3 + [".json"] * 3


def test_a_missing_gpu_can_be_a_failure(tmp_path):
    source = """
        import gradparity as gp

        def test_auto():
            gp.run_on_ranks(print)
        """
    code, output = run_pytest(
        tmp_path, source, "--gradparity-device=cuda", "--gradparity-require-gpu"
    )
    assert code == 1 and "needs a CUDA GPU" in output, output


def test_a_file_in_place_of_the_reports_folder(tmp_path):
    code, output = run_pytest(tmp_path, "", "--gradparity-reports=pytest.ini")
    assert code == pytest.ExitCode.USAGE_ERROR and "needs a folder" in output
