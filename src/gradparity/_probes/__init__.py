"""Hooks that record sharding, collectives and memory."""

from gradparity._base.events import CollectiveEvent, MemoryEvent, ShardingEvent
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

__all__ = [
    "CollectiveEvent",
    "MemoryEvent",
    "ShardingEvent",
    "assert_collectives",
    "assert_launches_before_waits",
    "assert_memory_within",
    "assert_same_order",
    "expected_all_gather_bytes",
    "expected_fsdp_memory",
    "record_collectives",
    "record_memory",
    "record_sharding",
]
