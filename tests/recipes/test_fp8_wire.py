"""The layout and the rounding of 8-bit gradients, with no rank started."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gradparity._recipes.fp8 import FLOAT8, Wire, quantize

pytestmark = pytest.mark.cpu_only


def round_trip(values):
    payload, scales = quantize(values, [len(values)])
    return payload.view(FLOAT8).float() * scales


@given(st.lists(st.integers(0, 40), min_size=1, max_size=8), st.integers(1, 9))
def test_every_element_has_one_place_in_the_rows(sizes, world_size):
    wire = Wire(sizes, world_size)
    rows = wire.blank_rows(world_size, torch.device("cpu"))
    covered = [torch.zeros(size) for size in sizes]
    for row, segments in zip(rows, wire.segments, strict=True):
        for slot, segment in enumerate(segments):
            covered[segment.tensor][segment.in_tensor] += 1
            row[segment.in_chunk] += 1
            wire.scales(row)[slot : slot + 1].view(torch.uint8).add_(1)
    assert all((counts == 1).all() for counts in covered)
    assert rows.max() <= 1
    assert rows.sum() == sum(sizes) + 4 * sum(map(len, wire.segments))


def test_scales_stay_cheap_on_a_thousand_ranks():
    sizes = [768 * 3072, 3072, 768 * 3072, 768, 768 * 2304, 2304, 768, 768]
    assert Wire(sizes, 1024).blank_rows(1024, torch.device("meta")).numel() < 1.01 * sum(sizes)


@pytest.mark.parametrize("magnitude", [1e-35, 1e-8, 1.0, 1e37])
def test_the_error_does_not_depend_on_the_magnitude(magnitude):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)) * magnitude
    error = (round_trip(values) - values).double().norm()
    assert error < 0.03 * values.double().norm()


@pytest.mark.parametrize("values", [torch.zeros(5), torch.zeros(0)])
def test_zeros_stay_zeros(values):
    assert torch.equal(round_trip(values), values)
