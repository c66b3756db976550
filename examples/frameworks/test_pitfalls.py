"""The faults of other frameworks that the manual lists are still there."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def printed_by(name, folder):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = Path(__file__).parent / "pitfalls" / name
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *torchrun, script]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True).splitlines()


def test_the_tensor_parallel_plans_of_transformers(tmp_path):
    pytest.importorskip("transformers", minversion="5.27")
    lines = [line for line in printed_by("transformers_plans.py", tmp_path) if "is off by" in line]
    llama, *others = (float(line.split()[-1]) for line in lines)
    assert llama == 0 and len(others) == 5 and min(others) > 0.05


def test_lightnings_trainer(tmp_path):
    pytest.importorskip("lightning")
    lines = [
        line for line in printed_by("lightning_trainer.py", tmp_path) if line.startswith("The ")
    ]
    assert [line.split()[-1] for line in lines] == ["True", "True"]
