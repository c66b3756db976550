"""Callables as people pass them."""

import dataclasses
import functools
import importlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from gradparity import Options, WorkerError, check_parity, run_on_ranks
from gradparity._launch import pickling
from gradparity._launch.launcher import launch
from kit.processes import make_job, run_python, write

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def import_from_tmp(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def load(tmp_path, import_from_tmp):
    def write_and_import(name, source):
        os.utime(write(tmp_path / f"{name}.py", source), (0, 0))  # An edited one goes by value.
        importlib.invalidate_caches()
        return import_from_tmp(name)

    return write_and_import


def test_a_local_class_comes_back_as_itself_and_unchanged():
    offset = 10

    @dataclasses.dataclass
    class Answer:
        value: int

        def shifted(self):
            return self.value + offset

    method = Answer.shifted
    assert run_on_ranks(lambda ctx: Answer(Answer(ctx.rank).shifted())) == [Answer(10), Answer(11)]
    assert Answer.shifted is method


def test_arguments_that_close_over_one_object_share_it_on_the_ranks():
    seen = []

    def program(ctx, arguments, payload, emit):
        arguments["record"](ctx.rank)
        emit(arguments["recall"]())

    def work(launcher):
        with launcher.start(program, [None, None]) as ranks:
            return ranks.gather()

    job = make_job(record=lambda value: seen.append(value), recall=lambda: seen)
    assert launch(job, work) == [[0], [1]]


def test_what_cannot_be_pickled_is_named_before_any_rank_starts():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"^loss_fn cannot be pickled.*lock.*inside the function"):
        launch(make_job(optim=print, loss_fn=lambda: lock), pytest.fail)


def test_a_result_that_cannot_be_pickled():
    with pytest.raises(WorkerError, match="result of fn cannot be pickled"):
        run_on_ranks(lambda ctx: threading.Lock())


def test_ranks_run_the_loaded_code_after_its_source_is_edited(tmp_path, import_from_tmp):
    write(tmp_path / "edited_part.py", "def value(): return 'loaded'")
    write(tmp_path / "edited_user.py", "import edited_part\ndef ask(_): return edited_part.value()")
    user = import_from_tmp("edited_user")
    write(tmp_path / "edited_part.py", "def value(): return 'edited later'")
    assert run_on_ranks(user.ask) == ["loaded"] * 2


def test_ranks_see_the_callers_globals(tmp_path, import_from_tmp, monkeypatch):
    write(tmp_path / "settings.py", "FAST = False\ndef kernel(): return 'plain'")
    source = """
        import logging, threading, torch, settings

        TARGET, SIZES = torch.randn(3), {"width": 1}
        LOG, LOCKED = logging.getLogger("mine"), torch.nn.Identity()
        LOCKED.lock = threading.Lock()

        class Model:
            def read(self):
                LOG.debug(LOCKED)
                return TARGET.tolist(), SIZES["width"], settings.FAST, settings.kernel()

        def ask(ctx):
            return Model().read()
        """
    os.utime(write(tmp_path / "with_globals.py", source), (0, 0))
    os.utime(tmp_path / "settings.py", (0, 0))  # or they would go by value, as edited modules do
    user = import_from_tmp("with_globals")
    user.SIZES["width"] = 2
    monkeypatch.setattr(user.settings, "FAST", True)
    monkeypatch.setattr(user.settings, "kernel", lambda: "fused")
    with pytest.warns(UserWarning, match=r"^Not sent: with_globals\.LOCKED\. "):
        assert run_on_ranks(user.ask) == [(user.TARGET.tolist(), 2, True, "fused")] * 2


def test_patches_to_classes_tables_and_objects_arrive(load, monkeypatch):
    load("only_inside", "SCALE = 1")
    source = """
        import torch

        class Config:
            def __init__(self):
                self.fast, self.activation = False, torch.relu

        class Layer:
            eps = 1e-5

            def forward(self):
                return "plain"

            @staticmethod
            def helper():
                return 1

        def scaled(factor):
            return lambda: factor

        CONFIG, KERNELS, scale = Config(), {"act": torch.relu, "own": scaled(1)}, scaled(1)

        def ask(ctx):
            import only_inside

            config = CONFIG.fast, CONFIG.activation.__name__
            layer = Layer.eps, Layer().forward(), Layer.helper()
            return config, layer, KERNELS["act"].__name__, scale(), only_inside.SCALE
        """
    user = load("patched", source)
    assert run_on_ranks(user.ask)[1] == ((False, "relu"), (1e-5, "plain", 1), "relu", 1, 1)
    user.CONFIG.fast, user.CONFIG.activation = True, torch.tanh
    monkeypatch.setattr(user.Layer, "eps", 0.5)
    monkeypatch.setattr(user.Layer, "forward", lambda self: "fused")
    monkeypatch.setattr(user.Layer, "helper", staticmethod(lambda: 2))
    monkeypatch.setitem(user.KERNELS, "act", torch.nn.functional.silu)
    monkeypatch.setattr(user, "scale", user.scaled(3))
    monkeypatch.setattr(sys.modules["only_inside"], "SCALE", 4)
    assert run_on_ranks(user.ask)[1] == ((True, "tanh"), (0.5, "fused", 2), "silu", 3, 4)


def test_a_patch_that_cannot_be_sent_is_named_in_the_report(load, monkeypatch):
    source = "import torch\ndef hook(): pass\ndef build(): return hook() or torch.nn.Linear(4, 4)"
    user, lock = load("hooked", source), threading.Lock()
    monkeypatch.setattr(user, "hook", lambda: lock.locked())
    monkeypatch.setattr(user, "unread", [lambda: lock], raising=False)
    report = check_parity(user.build, DistributedDataParallel, torch.optim.AdamW, torch.randn(8, 4))
    assert "Not sent: hooked.hook. " in " ".join([*report.notes, *report.caveats.values()])


def test_ranks_import_only_the_submodules_that_they_need(tmp_path, import_from_tmp):
    source = "import sys\ndef ask(_): return 'bundle.heavy' in sys.modules"
    for name, text in {"__init__": "", "heavy": "", "light": source}.items():
        os.utime(write(tmp_path / "bundle" / f"{name}.py", text), (0, 0))
    import_from_tmp("bundle.heavy")
    assert run_on_ranks(import_from_tmp("bundle.light").ask) == [False, False]


@pytest.mark.filterwarnings("error:Not sent")
def test_what_torch_does_to_an_optimizers_class_is_no_patch(load):
    source = """
        import torch

        class Own(torch.optim.Rprop):
            def step(self):
                pass

        class Heir(torch.optim.ASGD):
            pass

        def ask(ctx):
            return ctx.rank
        """
    user = load("optimizers", source)
    for kind in (user.Own, user.Heir):
        kind([torch.ones(1)])
    assert run_on_ranks(user.ask) == [0, 1]


@pytest.mark.parametrize("line", ["# LOCAL_RANK", "from ranked_part import MINE"])
def test_a_flag_arrives_beside_what_depends_on_the_rank(load, monkeypatch, line):
    load("ranked_part", "import os\nMINE = os.environ.get('LOCAL_RANK')")
    line = line.replace("LOCAL_RANK", '"LOCAL_RANK"')
    user = load("flagged", f"MINE, FAULT = None, False\n{line}\ndef ask(_): return MINE, FAULT")
    monkeypatch.setattr(user, "FAULT", True)
    own = ["0", "1"] if "import" in line else [None, None]
    assert run_on_ranks(user.ask) == [(mine, True) for mine in own]


def test_a_module_that_reads_its_rank_keeps_its_own_globals(tmp_path, import_from_tmp):
    source = "import os\nMINE = os.environ.get('RANK')\ndef ask(_): return MINE"
    os.utime(write(tmp_path / "ranked.py", source), (0, 0))
    assert run_on_ranks(import_from_tmp("ranked").ask) == ["0", "1"]


def test_a_notebook_cell():
    cell = "import math\nscale = 3\ndef f(ctx):\n    return math.floor(scale / ctx.world_size)\n"
    namespace = {"__name__": "__main__"}
    exec(compile(cell, "<cell 1>", "exec"), namespace)
    assert run_on_ranks(namespace["f"]) == [1, 1]
    namespace["scale"] = 8
    assert run_on_ranks(namespace["f"]) == [4, 4]


def test_a_cached_function_that_calls_itself():
    @functools.cache
    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert run_on_ranks(lambda ctx: factorial(3 + ctx.rank)) == [6, 24]


def test_a_script_with_no_main_guard_prints_only_its_own_output(tmp_path):
    script = """
        import psutil, torch
        from gradparity import run_on_ranks

        assert not psutil.Process().children(), "importing started a process"

        class Model(torch.nn.Linear):
            pass

        print(run_on_ranks(lambda ctx: Model(2, 1 + ctx.rank).out_features))
        """
    script = write(tmp_path / "script.py", script)
    assert run_python("-X", "dev", script, cwd=tmp_path) == (0, "[1, 2]\n")


def test_a_class_that_torch_has_renamed_reaches_the_ranks():
    from torch.nn.attention import SDPBackend

    chosen = SDPBackend.MATH
    assert run_on_ranks(lambda ctx: (chosen, SDPBackend), world_size=1) == [(chosen, SDPBackend)]


def test_a_process_is_not_dated_before_its_start(monkeypatch):
    """Or a module that a script writes just before it starts pytest would travel by value."""
    for _ in range(20):
        before = time.time()
        # Not a fork of this process, which takes longer than the tick that could be lost.
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            monkeypatch.setattr(pickling, "Path", lambda _: Path(f"/proc/{child.pid}/stat"))
            assert pickling._process_start() >= before - 1e-3


@pytest.mark.cpu_only
def test_a_package_in_a_target_folder_is_not_the_users_but_its_neighbour_is(tmp_path):
    write(tmp_path / "vendored-1.0.dist-info" / "RECORD", "vendored/__init__.py,,\n")
    write(tmp_path / "vendored" / "__init__.py", "FLAG = 0")
    write(tmp_path / "beside.py", "FLAG = 0")
    script = """
        import beside, vendored, gradparity as gp
        beside.FLAG = vendored.FLAG = 1
        print(gp.run_on_ranks(lambda ctx: (beside.FLAG, vendored.FLAG), world_size=1))
        """
    code, output = run_python(write(tmp_path / "script.py", script), cwd=tmp_path)
    assert code == 0 and "[(1, 0)]" in output, output


@pytest.mark.cpu_only
def test_sending_the_users_modules_is_within_the_time_out():
    with pytest.raises(WorkerError, match="state of your modules was still being prepared"):
        run_on_ranks(print, options=Options(timeout=1e-9))
