"""Every public name. Each is a promise to all later releases, so add one only to keep it."""

from gradparity._check import check_parity
from gradparity._check_training import check_training, run_script
from gradparity._errors import HealthCheckError, ParityError, ParityWarning, WorkerError
from gradparity._findings import Finding
from gradparity._mesh import Context
from gradparity._options import Options, Precision, Reference, Restart, Setup, Split
from gradparity._recipes.compiling import compiled
from gradparity._recipes.fp8 import Fp8HookState, fp8_compress_hook
from gradparity._recipes.pipeline import pipelined
from gradparity._record.assertions import (
    assert_collectives,
    assert_launches_before_waits,
    assert_memory_within,
    assert_same_order,
    expected_all_gather_bytes,
    expected_fsdp_memory,
)
from gradparity._record.collectives import record_collectives
from gradparity._record.events import CollectiveEvent, MemoryEvent, ShardingEvent
from gradparity._record.memory import record_memory
from gradparity._record.sharding import record_sharding
from gradparity._replicas import assert_replicas_equal
from gradparity._report.regression import assert_same_run
from gradparity._report.report import Report
from gradparity._run_on_ranks import run_on_ranks

__all__ = [
    "CollectiveEvent",
    "Context",
    "Finding",
    "Fp8HookState",
    "HealthCheckError",
    "MemoryEvent",
    "Options",
    "ParityError",
    "ParityWarning",
    "Precision",
    "Reference",
    "Report",
    "Restart",
    "Setup",
    "ShardingEvent",
    "Split",
    "WorkerError",
    "assert_collectives",
    "assert_launches_before_waits",
    "assert_memory_within",
    "assert_replicas_equal",
    "assert_same_order",
    "assert_same_run",
    "check_parity",
    "check_training",
    "compiled",
    "expected_all_gather_bytes",
    "expected_fsdp_memory",
    "fp8_compress_hook",
    "pipelined",
    "record_collectives",
    "record_memory",
    "record_sharding",
    "run_on_ranks",
    "run_script",
]
