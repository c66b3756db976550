"""Times small checks against other ways of starting ranks: two ranks, DDP, three steps.

    python benchmarks/speed.py [--device cuda] [--checks 20] [--against SRC --rounds 5]

Each contender is a test file that pytest runs in a new process. gradparity trains and judges;
the others only train. Every ratio compares times from this one run.
"""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

CONFTEST = """
import json, pathlib
durations = {}

def pytest_runtest_logreport(report):
    assert not report.skipped, report.longrepr
    durations[report.nodeid] = durations.get(report.nodeid, 0) + report.duration

def pytest_sessionfinish():
    pathlib.Path("durations.json").write_text(json.dumps(list(durations.values())))
"""

WORKLOAD = """
import os, pytest, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

DEVICE, CHECKS = os.environ["SPEED_DEVICE"], int(os.environ["SPEED_CHECKS"])
BACKEND = "nccl" if DEVICE == "cuda" else "gloo"

def build():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

def place(rank):
    if DEVICE == "cuda":
        os.environ["LOCAL_RANK"] = str(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < 2:
            os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
        torch.cuda.set_device(rank % torch.cuda.device_count())

def train():
    model = DDP(build().to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 16, device=DEVICE)).square().mean()
        loss.backward()
        optimizer.step()
    loss.item()

def join_and_train(rank, file):
    place(rank)
    dist.init_process_group(BACKEND, store=dist.FileStore(file, 2), rank=rank, world_size=2)
    train()
    dist.destroy_process_group()
"""

GRADPARITY = """
import gradparity as gp

@pytest.mark.parametrize("number", range(CHECKS))
def test(number):
    gp.check_parity(build, DDP, torch.optim.AdamW, torch.randn(8, 16), steps=3, device=DEVICE)
"""

SPAWN = """
@pytest.mark.parametrize("number", range(CHECKS))
def test(number, tmp_path):
    torch.multiprocessing.spawn(join_and_train, (str(tmp_path / "store"),), nprocs=2)
"""

TEST_CASE = """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

for number in range(CHECKS):
    setattr(Test, f"test_{number}", lambda self: join_and_train(self.rank, self.file_name))
"""

CONTINUOUS = """
from torch.testing._internal import common_distributed

class Test(common_distributed.MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return BACKEND

    @classmethod
    def device_type(cls):
        return DEVICE

    @classmethod
    def _init_pg(cls, rank, world_size, file):
        place(rank)
        store = dist.FileStore(file, world_size)
        dist.init_process_group(BACKEND, store=store, rank=rank, world_size=world_size)
        cls.pg = dist.group.WORLD

for number in range(CHECKS):
    setattr(Test, f"test_{number}", lambda self: train())
"""

IMPORT = """
import time, torch
start = time.perf_counter()
import gradparity
imported = time.perf_counter()
gradparity.check_parity
print(imported - start, time.perf_counter() - imported)
"""


@dataclass
class Timing:
    """Seconds: for the whole run of pytest, and for each of its tests."""

    whole: float
    tests: list[float]

    @property
    def further(self) -> float:
        return statistics.median(self.tests[1:])


def run_file(
    source: str, device: str, checks: int, *options: str, path: str | None = None
) -> Timing | None:
    """`None`, with the reason printed, for a contender that cannot run here."""
    env = {**os.environ, "SPEED_DEVICE": device, "SPEED_CHECKS": str(checks)}
    if path is not None:
        env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.path.abspath(path), env.get("PYTHONPATH")])
        )
    if sys.platform == "linux":
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text(CONFTEST)
        Path(folder, "test_speed.py").write_text(WORKLOAD + source)
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=short", *options]
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        whole = time.perf_counter() - start
        if done.returncode:
            print(f"A contender failed:\n{(done.stdout + done.stderr)[-1500:]}", file=sys.stderr)
            return None
        return Timing(whole, json.loads(Path(folder, "durations.json").read_text()))


def in_turns(runs: dict[str, Callable[[], Timing | None]], rounds: int) -> dict[str, Timing]:
    """The medians of each. Taking turns keeps a busy minute from falling on one of them."""
    by_round = [[run() or sys.exit(1) for run in runs.values()] for _ in range(rounds)]
    return {
        name: Timing(
            statistics.median(timing.whole for timing in own),
            list(map(statistics.median, zip(*(timing.tests for timing in own), strict=True))),
        )
        for name, own in zip(runs, zip(*by_round, strict=True), strict=True)
    }


def time_import() -> list[float]:
    """Seconds for the import, and for the first use of a name, which loads the rest."""
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT]).split() for _ in range(5)]
    return [statistics.median(map(float, part)) for part in zip(*runs, strict=True)]


def describe_machine(device: str) -> str:
    hardware = torch.cuda.get_device_name() if device == "cuda" else platform.machine()
    versions = f"torch {torch.__version__}, Python {platform.python_version()}"
    return f"{versions}, {hardware}, {os.cpu_count()} cores"


def print_row(name: str, timing: Timing, ours: Timing) -> None:
    further = f"{timing.further:.3f} s ({timing.further / ours.further:.2f}x)"
    whole = f"{timing.whole:.1f} s ({timing.whole / ours.whole:.1f}x)"
    if len(timing.tests) != len(ours.tests):
        whole = "-"
    print(f"| {name} | {timing.tests[0]:.2f} s | {further} | {whole} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--checks", type=int, default=20, help="checks in a file, 2 or more")
    parser.add_argument("--against", help="the src folder of another version, to time as well")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each of gradparity's files")
    parser.add_argument("--only", default="", help="a regular expression over the other launchers")
    arguments = parser.parse_args()
    device, checks = arguments.device, arguments.checks
    if checks < 2:
        parser.error("--checks must be 2 or more")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU")

    # Installed packages have bytecode, so a checkout should not be timed without it.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print(describe_machine(device))
    print(
        "After torch, the import takes {:.4f} s and its first use {:.2f} s.\n".format(
            *time_import()
        )
    )
    print(f"| Launcher | First check | Each further check | File of {checks} |")
    print("| --- | --- | --- | --- |")
    run = partial(run_file, GRADPARITY, device, checks)
    runs = {
        "gradparity": run,
        "gradparity, on kept ranks": partial(run, "--gradparity-reuse-ranks"),
    }
    if arguments.against:
        runs[f"gradparity from {arguments.against}"] = partial(run, path=arguments.against)
    timings = in_turns(runs, arguments.rounds)
    ours = timings["gradparity"]
    for name, timing in timings.items():
        print_row(name, timing, ours)
    for name, source, count in (
        ("gradparity, not warmed by the plugin", GRADPARITY, 2),
        ("torch.multiprocessing.spawn", SPAWN, min(checks, 4)),
        ("MultiProcessTestCase", TEST_CASE, checks),
        ("MultiProcContinuousTest", CONTINUOUS, checks),
    ):
        if not re.search(arguments.only, name):
            continue
        if timing := run_file(source, device, count, "-p", "no:gradparity"):
            print_row(name, timing, ours)


if __name__ == "__main__":
    main()
