"""The short cuts for large tensors and for many small ones change no result."""

import hashlib
import math

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradparity as gp
from gradparity._mesh import Layout
from gradparity._shards.assemble import Gathered
from gradparity._shards.digests import start_digests
from gradparity._shards.shard import Shard
from gradparity._tolerance.distance import (
    fingerprint,
    fingerprints,
    measure,
    measure_stack,
    measure_whole,
    sketch,
)
from gradparity._tolerance.noise import Noise, Replays
from gradparity._tolerance.values import ValueTolerance

ROWS, COLUMNS = 301, 400
CUTS = {
    "rows": lambda full, low, high: Shard(
        full[low:high], (ROWS, COLUMNS), (((low, high),), ((0, COLUMNS),))
    ),
    "columns": lambda full, low, high: Shard(
        full[:, low:].contiguous() if low else full[:, :high].contiguous(),
        (ROWS, COLUMNS),
        (((0, ROWS),), ((low, COLUMNS if low else high),)),
    ),
    "flat": lambda full, low, high: Shard(
        full[low:high].flatten(), (ROWS, COLUMNS), span=(low * COLUMNS, high * COLUMNS)
    ),
}


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def version_1_digest(tensor):
    described = f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    return hashlib.sha256(described + tensor.detach().numpy().tobytes()).hexdigest()[:32]


@pytest.mark.parametrize("cut", CUTS)
def test_shards_hash_as_the_whole_tensor(cut):
    full = randn(ROWS, COLUMNS)
    shards = {0: {"w": CUTS[cut](full, 150, ROWS)}, 1: {"w": CUTS[cut](full, 0, 150)}}
    (replica,) = Gathered(shards, Layout({"dp": 2}, ("dp",)))["w"].replicas
    (hashing,) = start_digests([[replica.content]])
    assert torch.equal(replica.tensor, full) and hashing.result() == version_1_digest(full)


def test_a_report_has_the_digests_of_large_tensors():
    built = []

    def build():
        built.append(nn.Linear(COLUMNS, ROWS))
        return built[-1]

    report = gp.check_parity(build, fully_shard, torch.optim.AdamW, torch.randn(4, COLUMNS), 2)
    weights = [c.digest for c in report.comparisons if c.name == "weight"]
    assert weights[0] == version_1_digest(built[0].weight) and len(set(weights)) == 5


@pytest.mark.parametrize("shape", [(), (5,), (9, 12), (3, 4, 5), (3000,)])
def test_one_entry_of_a_stack_does_not_reach_another(shape):
    expected = randn(4, *shape) * torch.tensor([1, 1e-20, 1e9, 1]).view(4, *[1] * len(shape))
    actual = expected * (1 + 1e-3 * randn(4, *shape, seed=1))
    actual[3] = math.nan
    *stacked, broken = measure_stack(actual, expected)
    assert broken.error == math.inf
    for own, left, right in zip(stacked, actual.double(), expected.double(), strict=False):
        wanted = float((left - right).norm()), float(right.norm())
        for distance in (own, measure_whole(left, right)):
            assert (distance.error, distance.size) == pytest.approx(wanted, rel=1e-9, abs=0)
        assert own.worst_slice == pytest.approx(measure(left, right).worst_slice)
    for key, own in fingerprints(enumerate(expected)).items():
        torch.testing.assert_close(own, fingerprint(expected[key]), rtol=1e-5, atol=0)


def test_replays_are_drawn_only_while_a_tensor_is_in_doubt():
    expected, drawn = {name: randn(32, 32, seed=seed) for seed, name in enumerate("ab")}, []

    def noisy(name, noise, seed):
        return expected[name] + noise * randn(32, 32, seed=seed)

    def modelled():
        for number, noise in enumerate((1e-4, 1e-2, 1e-2)):
            drawn.append(number)
            yield {name: noisy(name, noise, 10 + number) for name in expected}

    def judge(error_of_b):
        drawn.clear()
        rule = ValueTolerance(Noise(expected, Replays(lambda _: expected, modelled)))
        verdicts = rule([("a", noisy("a", 1e-4, 5)), ("b", noisy("b", error_of_b, 6))])
        return [verdict.passed for verdict in verdicts], len(drawn), verdicts[0].tolerance < 1e-2

    assert judge(1e-4) == ([True, True], 1, True)
    assert judge(1e-2) == ([True, True], 2, True)
    assert judge(0.5) == ([True, False], 3, True)


def test_a_stage_that_has_failed_is_spared_the_search():
    expected, drawn = {"w": randn(32, 32, seed=0)}, []

    def perturbed(perturbation):
        drawn.append(perturbation)
        return {"w": expected["w"] + 1e-3 * randn(32, 32, seed=len(drawn))}

    def judge(has_failed):
        drawn.clear()
        rule = ValueTolerance(Noise(expected, Replays(perturbed, unit=1e-3)), has_failed=has_failed)
        (verdict,) = rule([("w", expected["w"] + 0.1 * randn(32, 32, seed=99))])
        return verdict.passed, len(drawn)

    assert (judge(has_failed=True), judge(has_failed=False)) == ((False, 2), (False, 26))


def test_a_small_tensor_has_the_same_fingerprint_alone_stacked_and_as_an_error():
    alike = {key: randn(3, 5, seed=key).t() for key in range(2)}
    assert torch.equal(fingerprint(alike[0]), sketch(alike[0], torch.zeros(5, 3)))
    assert all(
        map(torch.equal, fingerprints(alike.items()).values(), map(fingerprint, alike.values()))
    )


@pytest.mark.parametrize(
    ("noise", "error", "outcome"),
    [
        (1e-2, 1e-2, (True, 8)),
        (3e-4, 1e-2, (False, 30)),  # one rounding is allowed only where the replays show it
        (3e-3, 6e-3, (True, 30)),  # and only half of what they show
        (6e-2, 5e-2, (True, 30)),  # more than one still takes the search
    ],
)
def test_one_rounding_in_half_precision_needs_no_search(noise, error, outcome):
    expected, drawn = {"w": randn(64, 64, seed=0)}, []

    def perturbed(perturbation):
        drawn.append(perturbation)
        size = noise * (20 if abs(perturbation.strength) > 3 else 1)
        return {"w": expected["w"] + size * randn(64, 64, seed=len(drawn))}

    def judge(reference_eps):
        drawn.clear()
        rule = ValueTolerance(Noise(expected, Replays(perturbed)), reference_eps=reference_eps)
        return rule([("w", expected["w"] + error * randn(64, 64, seed=99))])[0].passed, len(drawn)

    assert judge(torch.finfo(torch.bfloat16).eps) == outcome
    assert judge(0.0) == (outcome[0], 30)
