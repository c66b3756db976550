"""What a new torch breaks in recording costs a check a note. Here torch is changed on purpose."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from gradparity._record.compat import collectives
from gradparity._record.probes import PROBES, RankProbes
from kit.checks import check_mlp

pytestmark = pytest.mark.cpu_only

CPU = torch.device("cpu")
RENAME_AN_OPERATOR = """
from gradparity._record.compat.collectives import _OPS
_OPS["allreduce_as_it_was_"] = _OPS.pop("allreduce_")
"""


def test_a_renamed_operator_is_noted_once_and_memory_is_still_recorded(monkeypatch):
    monkeypatch.setitem(collectives._OPS, "allreduce_as_it_was_", ("all_reduce", 0, 0))
    with RankProbes(PROBES, CPU) as probes:
        with probes.phase("forward", 0):
            torch.ones(1000)
        first, second = probes.drain(last=True), probes.drain()
    assert len(first.notes) == 2 and all("c10d::allreduce_as_it_was_" in n for n in first.notes)
    assert first.memory[0].peak_bytes >= 4000
    assert not (first.watched or second.watched or second.notes)


@pytest.mark.parametrize("name", ["_prepare_profiler", "_engine_run_backward"])
def test_a_moved_name_costs_only_its_own_probe(name, monkeypatch):
    monkeypatch.delattr(torch.autograd, name)
    with RankProbes(PROBES, CPU) as probes, probes.phase("forward_backward", 0):
        recorded = probes.drain(last=True)
    [note] = recorded.notes
    assert "'memory' probe" in note and name in note and recorded.watched


def test_a_call_that_cannot_be_read_still_runs_but_a_bare_recording_says_so():
    def program(ctx):
        total = torch.ones(1)
        del dist.ProcessGroup.unbox
        with RankProbes((), CPU) as probes:
            dist.all_reduce(total)
            recorded = probes.drain()
        with pytest.raises(RuntimeError, match="cannot record"), gp.record_collectives():
            dist.all_reduce(total)
        return total.item(), recorded.watched, len(recorded.notes)

    assert gp.run_on_ranks(program, device="cpu") == [(2, False, 1)] * 2


def test_a_check_passes_though_an_operator_was_renamed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RENAME_AN_OPERATOR)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    options = gp.Options(fresh_interpreters=True, env={"PYTHONPATH": path})
    report = check_mlp(DDP, probes=["collectives"], options=options)
    assert report.collectives == [[], []] and not report.caveats


def test_a_check_passes_though_fsdp_has_moved_a_name():
    def wrap(model):
        from torch.distributed.fsdp import _runtime_utils

        del _runtime_utils._prefetch_handle  # FSDP1's, which FSDP2 does without
        return fully_shard(model)

    report = check_mlp(wrap, probes=["sharding", "collectives"])
    assert report.sharding == [[], []] and all(report.collectives)


def test_the_package_imports_without_dynamos_private_switch():
    code = (
        "import torch._dynamo; del torch._C._dynamo.eval_frame._FrameExecStrategy;"
        "import gradparity; print(gradparity.fp8_compress_hook.__name__)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.split() == ["fp8_compress_hook"], done.stderr
