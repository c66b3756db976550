"""Properties of the pure judging code, on seeded random tensors. No process is started."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gradparity._diagnosis.diagnose import diagnose
from gradparity._diagnosis.failure import Evidence
from gradparity._mesh import Layout
from gradparity._shards.assemble import Gathered
from gradparity._shards.digests import digest
from gradparity._shards.shard import Cut, Shard, shard_runs
from gradparity._tolerance.compare import compare
from gradparity._tolerance.distance import measure, sketch
from gradparity._tolerance.noise import Noise, Replays
from gradparity._tolerance.updates import UpdateTolerance
from gradparity._tolerance.values import ValueTolerance

pytestmark = pytest.mark.cpu_only
seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

SEEDS = st.integers(0, 2**31)
SHAPES = st.lists(st.integers(1, 12), max_size=3).map(tuple)
MATRICES = st.tuples(st.integers(16, 200), st.integers(8, 40))
SCALES = st.sampled_from([1e-25, 1e-9, 1.0, 1e12])
NOISES = st.sampled_from([1e-7, 1e-5, 1e-2])
DP2 = Layout({"dp": 2}, ("dp",))


def randn(shape, *seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(seed) % 2**31))


def noisy(expected, noise, *seed):
    return expected + noise * expected.double().square().mean().sqrt().item() * randn(
        expected.shape, *seed
    )


def judge(replicas, expected, noise=1e-7, perturbed=None, layout=DP2):
    """The findings for one tensor, of which each rank holds a whole copy."""
    actual = Gathered(
        {r: {"w": Shard(c, tuple(expected.shape))} for r, c in enumerate(replicas)}, layout
    )
    perturbed = perturbed or (lambda s: noisy(expected, noise * s.strength, s.seed, 1))
    replays = Replays(lambda perturbation: {"w": perturbed(perturbation)}, unit=noise)
    results = compare(actual, {"w": expected}, ValueTolerance(Noise({"w": expected}, replays)))
    failed = [result for result in results if not result.passed]
    return diagnose("grad", 0, failed, actual, {"w": expected}, Evidence(layout))


@seeded
@given(SHAPES, SEEDS, SCALES, NOISES)
def test_an_error_like_the_noise_passes(shape, seed, scale, noise):
    expected = scale * randn(shape, seed)
    assert not judge([noisy(expected, noise, seed, 2)] * 2, expected, noise)


@seeded
@given(MATRICES, SEEDS, SCALES, NOISES)
def test_an_error_far_above_the_noise_fails_without_a_guess(shape, seed, scale, noise):
    expected = scale * randn(shape, seed)
    (finding,) = judge([noisy(expected, 40 * noise, seed, 2)] * 2, expected, noise)
    assert finding.cause == "unknown"


@seeded
@given(MATRICES, SEEDS, SCALES, NOISES, st.sampled_from([1 + 1e-5, 0.999, 0.5, 2.0, -1.0]))
def test_a_factor_is_found_even_inside_the_noise(shape, seed, scale, noise, factor):
    expected = scale * randn(shape, seed)
    (finding,) = judge([expected * factor] * 2, expected, noise)
    assert finding.cause == "scaled"
    assert finding.factor == pytest.approx(factor, abs=2e-7)


@settings(seeded, max_examples=15)
@given(SEEDS, st.integers(0, 19_999))
def test_one_bad_row_is_not_lost_in_a_large_tensor(seed, row):
    expected = randn((20_000, 8), seed)
    actual = noisy(expected, 1e-2, seed, 2)
    actual[row] += 2
    (finding,) = judge([actual] * 2, expected, 1e-2)
    assert (finding.cause, finding.detail) == ("localized", f"only row {row} is wrong")


@seeded
@given(MATRICES, SEEDS, st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_value_that_is_not_finite_never_passes(shape, seed, value):
    expected = randn(shape, seed)
    actual = expected.clone()
    actual.view(-1)[seed % actual.numel()] = value
    assert judge([actual] * 2, expected, 1e-2)[0].cause == "non_finite"
    assert not judge([actual] * 2, actual.clone())


@seeded
@given(MATRICES, SEEDS)
def test_one_last_place_parts_data_replicas_but_not_others(shape, seed):
    expected = randn(shape, seed)
    other = expected.clone()
    other[0, 0] = other[0, 0].nextafter(torch.tensor(math.inf))
    (finding,) = judge([expected, other], expected)
    assert (finding.cause, finding.ranks, finding.tolerance) == ("replicas_differ", (0, 1), 0)
    assert not judge([expected, other], expected, layout=Layout({"tp": 2}, ()))


@seeded
@given(MATRICES, SEEDS, st.lists(st.floats(0, 2), min_size=1, max_size=4))
def test_flips_are_excused_and_a_smaller_fault_beside_them_is_not(shape, seed, margins):
    expected = randn(shape, seed)

    def flipped(unit):
        jump = torch.zeros_like(expected)
        jump[unit] = 0.1 * randn(shape[1:], seed, unit, 3)
        return jump

    def perturbed(perturbation):
        pushes = perturbation.strength * randn((len(margins),), perturbation.seed, seed, 4)
        jumps = [flipped(unit) for unit, margin in enumerate(margins) if pushes[unit] > margin]
        return noisy(expected, 1e-7 * perturbation.strength, perturbation.seed, 1) + sum(jumps)

    actual = noisy(expected, 1e-7, seed, 2) + flipped(0)
    assert not judge([actual] * 2, expected, perturbed=perturbed)
    assert judge([noisy(actual, 1e-4, seed, 5)] * 2, expected, perturbed=perturbed)


@seeded
@given(st.integers(0, 30), st.integers(1, 4), st.integers(1, 4))
def test_shards_are_cut_as_torch_chunk_cuts_them(length, dp, tp):
    def chunk(values, count, position):
        parts = values.chunk(count)
        return parts[position] if position < len(parts) else values[:0]

    for d in range(dp):
        for t in range(tp):
            runs = shard_runs(
                length, [Cut(tp, dp, d), Cut(1, tp, t)] if tp > 1 else [Cut(1, dp, d)]
            )
            expected = chunk(chunk(torch.arange(length), tp, t), dp, d)
            assert [i for run in runs for i in range(*run)] == expected.tolist()


@seeded
@given(MATRICES, SEEDS, st.integers(2, 4), st.integers(1, 3), st.integers(0, 1))
def test_shards_join_to_the_whole_and_a_wrong_one_is_named(shape, seed, ranks, factor, dim):
    expected = randn(shape, seed)
    layout = Layout({"tp": ranks}, ())

    def shard(rank, scale):
        runs = shard_runs(shape[dim], [Cut(factor, ranks, rank)])
        index = torch.tensor([i for run in runs for i in range(*run)], dtype=torch.long)
        box = tuple(runs if d == dim else ((0, shape[d]),) for d in range(2))
        return {"w": Shard(expected.index_select(dim, index) * scale, shape, box)}

    right = Gathered({rank: shard(rank, 1) for rank in range(ranks)}, layout)
    assert torch.equal(right.tensors()["w"], expected)
    wrong = Gathered({rank: shard(rank, 1 if rank else 3) for rank in range(ranks)}, layout)
    noise = Noise({"w": expected}, Replays(lambda perturbation: {"w": expected}))
    failed = compare(wrong, {"w": expected}, ValueTolerance(noise))
    (finding,) = diagnose("grad", 0, failed, wrong, {"w": expected}, Evidence(layout))
    assert (finding.cause, finding.ranks) == ("localized", (0,))


@seeded
@given(MATRICES, SEEDS, st.sampled_from([torch.float32, torch.bfloat16]))
def test_update_allows_a_last_place_and_not_a_doubled_step(shape, seed, dtype):
    before = (0.02 * randn(shape, seed)).to(dtype)
    change = 1e-4 * randn(shape, seed, 1).sign()
    expected = (before + change).to(dtype)
    rule = UpdateTolerance({"w": before}, {"w": expected})
    tie = expected.clone()
    tie[0, 0] = tie[0, 0].nextafter(torch.zeros((), dtype=dtype))
    twice = (before + 2 * change).to(dtype)
    rounded, doubled, lost = rule([("w", tie), ("w", twice), ("w", before)])
    assert not lost.passed
    assert rounded.passed
    assert not doubled.passed


@seeded
@given(st.tuples(st.integers(1, 300), st.integers(1, 300)), SEEDS)
def test_a_sketch_keeps_the_size_of_the_error(shape, seed):
    actual, expected = randn(shape, seed), randn(shape, seed, 1)
    assert float(sketch(actual, expected).norm()) == pytest.approx(
        measure(actual, expected).error, rel=0.1
    )


@seeded
@given(MATRICES, SEEDS)
def test_a_digest_depends_on_values_and_not_on_strides(shape, seed):
    tensor = randn(shape, seed)
    assert digest(tensor) == digest(tensor.T.contiguous().T)
    assert (
        len({digest(tensor), digest(-tensor), digest(tensor.flatten()), digest(tensor.flip(0))})
        == 4
    )
