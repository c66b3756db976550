from dataclasses import replace

import pytest
import torch

import gradparity as gp
from kit.models import Block, Net

GATHER = gp.CollectiveEvent("all_gather", torch.float32, 4, 8, (0, 1), module="a", step=0)
REDUCE = gp.CollectiveEvent("all_reduce", torch.float16, 2, 2, (0, 1), "sum", "backward", step=1)
EVENTS = [GATHER, replace(GATHER, module="b", out_bytes=16), REDUCE]
MEMORY = [gp.MemoryEvent("forward", 100, 50, 0), gp.MemoryEvent("backward", 200, 50, 0)]


@pytest.mark.parametrize(
    "assertion",
    [
        lambda: gp.assert_same_order([], []),
        lambda: gp.assert_collectives([], "all_reduce", count=0),
        lambda: gp.assert_launches_before_waits([]),
        lambda: gp.assert_memory_within([], 1),
    ],
)
def test_an_empty_recording_fails(assertion):
    with pytest.raises(AssertionError, match="empty"):
        assertion()


def test_what_holds_passes():
    gp.assert_collectives(EVENTS, "all_gather", count=2, in_bytes=4, out_bytes=[8, 16])
    gp.assert_collectives(EVENTS, "all_gather", ranks=range(2), out_bytes={"a": 8, "b": 16})
    gp.assert_collectives(EVENTS, "all_reduce", phase="backward", dtype=torch.float16, op="sum")
    gp.assert_collectives(EVENTS, "all_reduce", step=0, count=0)
    gp.assert_same_order(EVENTS, [replace(event, step=None, index=9) for event in EVENTS])
    gp.assert_memory_within(MEMORY, 200)
    gp.assert_memory_within(MEMORY, {"forward": 100})


@pytest.mark.parametrize(
    ("expectation", "message"),
    [
        ({"count": 1}, "Expected 1 all_gather, but found 2"),
        ({"count": 0}, "Expected 0 all_gather, but found 2"),
        ({"phase": "backward"}, "Expected some all_gather in backward, but found 0"),
        ({"dtype": torch.uint8}, "dtype=torch.uint8"),
        ({"ranks": [0, 2]}, r"ranks=\(0, 2\)"),
        ({"op": "max"}, "op=max"),
        ({"out_bytes": 8}, r"\[8, 8\], but found \[8, 16\]"),
        ({"out_bytes": [8]}, r"\[8\], but found \[8, 16\]"),
        ({"out_bytes": {"a": 8}}, r"\[8, None\]"),
        ({"out_bytes": {"a": 8, "b": 16, "c": 1}}, r"modules \['c'\]"),
    ],
)
def test_each_wrong_expectation_fails(expectation, message):
    with pytest.raises(AssertionError, match=message):
        gp.assert_collectives(EVENTS, "all_gather", **expectation)


def test_a_selection_that_could_never_match_is_refused():
    with pytest.raises(ValueError, match="kind must be one of"):
        gp.assert_collectives(EVENTS, "allreduce", count=0)
    with pytest.raises(ValueError, match="have a step"):
        gp.assert_collectives([replace(REDUCE, step=None)], "all_reduce", step=0, count=0)
    with pytest.raises(TypeError, match="one rank's"):
        gp.assert_collectives([EVENTS], "all_reduce", count=0)


def test_a_prefix_is_not_the_same_order():
    with pytest.raises(AssertionError, match=r"(?s)at event 2.*- backward: all_reduce"):
        gp.assert_same_order(EVENTS[:2], EVENTS)


def test_launches_and_waits_are_ordered_within_each_step():
    times = [(0, 0, 2), (0, 1, 3), (1, 4, 6), (1, 5, 7)]
    events = [replace(REDUCE, step=step, index=at, waited_at=wait) for step, at, wait in times]
    gp.assert_launches_before_waits(events)
    with pytest.raises(AssertionError, match="launched after"):
        gp.assert_launches_before_waits([replace(event, step=0) for event in events])
    with pytest.raises(AssertionError, match="Found no all_gather"):
        gp.assert_launches_before_waits(events, "all_gather")


@pytest.mark.parametrize(
    ("events", "budget", "message"),
    [
        (MEMORY, 199, "backward of step 0: 200 bytes at the peak, 1 above"),
        (MEMORY, {"optimizer": 999}, "only .* were recorded"),
        ([gp.MemoryEvent("forward", 0, 0)], 1, "right device"),
    ],
)
def test_a_memory_budget_fails(events, budget, message):
    with pytest.raises(AssertionError, match=message):
        gp.assert_memory_within(events, budget)


def test_expected_bytes_pad_dim_0_and_give_tied_weights_to_the_root():
    model = Net(width=3)
    assert gp.expected_all_gather_bytes(model, 2, Block)["blocks.0"] == 4 * (4 + 4 * 3 + 4)
    assert gp.expected_all_gather_bytes(model, 2, Block, flat=True)["blocks.0"] == 4 * 16
    model.head.weight = model.blocks[0].linear.weight
    expected = gp.expected_all_gather_bytes(model, 2, "blocks.*", float8=True)
    assert expected == {"": 12 + 16, "blocks.0": 32, "blocks.1": 12 + 32}


@pytest.mark.parametrize("arguments", [{"units": "layers.*"}, {"float8": ["weight"]}])
def test_a_pattern_that_matches_nothing_is_refused(arguments):
    with pytest.raises(ValueError, match="matches no"):
        gp.expected_all_gather_bytes(Net(), 2, **arguments)
