"""Every public name. Each is a promise to all later releases, so add one only to keep it."""

from gradparity._api.check import check_parity
from gradparity._api.run_on_ranks import run_on_ranks
from gradparity._base.errors import HealthCheckError, ParityError, WorkerError
from gradparity._base.events import CollectiveEvent, MemoryEvent, ShardingEvent
from gradparity._base.findings import Finding
from gradparity._base.mesh import Context
from gradparity._base.options import Options, Precision, Reference, Setup
from gradparity._probes.assertions import (
    assert_collectives,
    assert_launches_before_waits,
    assert_memory_within,
    assert_same_order,
)
from gradparity._probes.collectives import record_collectives
from gradparity._probes.expectations import expected_all_gather_bytes, expected_fsdp_memory
from gradparity._probes.memory import record_memory
from gradparity._probes.sharding import record_sharding
from gradparity._report.regression import assert_same_run
from gradparity._report.report import Report
from gradparity._systems.compiling import compiled
from gradparity._systems.fp8_hook import Fp8HookState, fp8_compress_hook
from gradparity._systems.pipeline import pipelined

__all__ = [
    "CollectiveEvent",
    "Context",
    "Finding",
    "Fp8HookState",
    "HealthCheckError",
    "MemoryEvent",
    "Options",
    "ParityError",
    "Precision",
    "Reference",
    "Report",
    "Setup",
    "ShardingEvent",
    "WorkerError",
    "assert_collectives",
    "assert_launches_before_waits",
    "assert_memory_within",
    "assert_same_order",
    "assert_same_run",
    "check_parity",
    "compiled",
    "expected_all_gather_bytes",
    "expected_fsdp_memory",
    "fp8_compress_hook",
    "pipelined",
    "record_collectives",
    "record_memory",
    "record_sharding",
    "run_on_ranks",
]
