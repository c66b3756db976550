"""A job under torchrun on two hosts, made as network namespaces with no folder in common."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest

pytestmark = pytest.mark.cpu_only

JOB = """
import torch, torch.distributed as dist, gradparity as gp
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
build = lambda: torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 4))
check = lambda wrap: gp.check_parity(build, wrap, torch.optim.AdamW, torch.ones(8, 512).triu(), 2)
print(check(fully_shard).passed)
try:
    check(lambda model: [fully_shard(model[0]), model][1])
except gp.ParityError as error:
    print(error.report.findings[0].cause, error.report.origin.module)

model = DistributedDataParallel(build())
print(gp.assert_replicas_equal(model).passed)
model.module[1].bias.data += dist.get_rank()
try:
    gp.assert_replicas_equal(model)
except gp.ParityError as error:
    print(error.report.findings[0].name)
dist.destroy_process_group()
"""
# Each host has temporary folders of its own.
APART = 'mount -t tmpfs tmpfs "$TMPDIR" && mount -t tmpfs tmpfs /dev/shm && exec "$@"'


def ip(*words, check=True):
    return subprocess.run(["ip", *words], check=check, capture_output=True)


@pytest.fixture
def hosts():
    """Two namespaces that reach each other and nothing else."""
    names = [f"gradparity-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as cleanup:
        for name in names:
            if not shutil.which("ip") or ip("netns", "add", name, check=False).returncode:
                pytest.skip("network namespaces cannot be made here")
            cleanup.callback(ip, "netns", "delete", name)
        pair = "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1]
        if ip("link", "add", *pair, check=False).returncode:
            pytest.skip("namespaces cannot be connected here")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def test_both_calls_work_across_two_hosts(hosts, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "own").mkdir()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "wire", "TMPDIR": str(tmp_path / "own")}
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=10.0.0.1",
    ]
    with ExitStack() as running:
        processes = []
        for node, name in enumerate(hosts):
            words = ["ip", "netns", "exec", name, "sh", "-c", APART, "sh", *torchrun]
            words += [f"--node-rank={node}", str(tmp_path / "job.py")]
            process = subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True)
            running.enter_context(process)
            running.callback(process.terminate)
            processes.append(process)
        printed = [process.communicate(timeout=200)[0].split() for process in processes]
    assert printed == [["True", "not_reduced", "1", "True", "1.bias"]] * 2
