"""Causes on faults that their rules were not written for, and on faults that only look alike."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradparity as gp
from catalogue import models
from catalogue import parallel as p
from catalogue.correct import FSDP2_BF16
from catalogue.entries import ADAM, SGD
from gradparity._diagnosis.advice import ADVICE, BY_STAGE, advice_for
from gradparity._diagnosis.diagnose import diagnose
from gradparity._diagnosis.failure import Evidence
from gradparity._diagnosis.patterns import shard_factors
from gradparity._findings import STAGES
from gradparity._mesh import Layout
from gradparity._shards.assemble import Gathered
from gradparity._shards.shard import Shard, shard_of
from gradparity._tolerance.compare import compare
from gradparity._tolerance.noise import Noise, Replays
from gradparity._tolerance.values import ValueTolerance, exactly
from kit.checks import check_lm, check_mlp, failure

WEIGHT = torch.randn(48, 48, generator=torch.Generator().manual_seed(0))


def causes(stage="grad", expected=WEIGHT, bound=None, **actual):
    layout, expected = Layout({"dp": 1}, ("dp",)), dict.fromkeys(actual, expected)
    ranks = Gathered({0: {name: shard_of(value) for name, value in actual.items()}}, layout)
    noise = Noise(expected, Replays(lambda perturbation: expected))
    rule = ValueTolerance(noise, 0.0, dict.fromkeys(actual, bound) if bound else {})
    findings = diagnose(stage, 0, compare(ranks, expected, rule), ranks, expected, Evidence(layout))
    return [finding.cause for finding in findings]


def with_rows(rows):
    return WEIGHT.index_add(0, torch.tensor(rows), WEIGHT[rows].roll(1, 1))


@pytest.mark.parametrize(
    ("actual", "cause"),
    [
        (with_rows([47]), "localized"),
        (with_rows([*range(8, 16), *range(24, 32), *range(40, 48)]), "localized"),
        (with_rows([0, 17, 19, 24, 29]), "unknown"),  # the tokens of one sequence
        (WEIGHT.clamp(max=WEIGHT.flatten().topk(2).values[1]), "unknown"),  # clipping by value
        (WEIGHT.T.contiguous(), "permuted"),
    ],
)
def test_a_place_is_a_cause_only_if_a_layout_could_make_it(actual, cause):
    assert causes(w=actual) == [cause]


def test_a_place_is_no_cause_beside_a_tensor_that_is_wrong_throughout():
    assert causes(w=with_rows([47]), other=with_rows([*range(48)])) == ["unknown"] * 2
    assert causes("result", w=with_rows([47])) == ["unknown"]


def test_a_permutation_is_named_where_no_error_is_allowed():
    layout, generator = Layout({"dp": 1}, ("dp",)), torch.Generator().manual_seed(0)
    expected = {str(index): torch.randn(48, 16, generator=generator) for index in range(20)}
    ranks = Gathered({0: {n: shard_of(own.roll(8, 0)) for n, own in expected.items()}}, layout)
    results = compare(ranks, expected, partial(exactly, expected))
    findings = diagnose("setup", 0, results, ranks, expected, Evidence(layout))
    assert [finding.cause for finding in findings] == ["permuted"] * 20


def test_another_sample_of_the_same_distribution_is_not_permuted():
    left, right = torch.randn(2, 4096, generator=torch.Generator().manual_seed(1))
    assert causes(expected=left, bound=0.1, w=right) == ["unknown"]


def test_rows_that_follow_from_one_tokens_gradient_are_no_place():
    def wrap(model):
        def without_the_first_token(module, args):
            (x := args[0].clone()).register_hook(
                lambda grad: grad.index_fill(1, torch.tensor([0], device=x.device), 0)
            )
            return x

        model.layers[0].register_forward_pre_hook(without_the_first_token)
        return DDP(model)

    def inputs(step, rank):
        return torch.randint(1, 48, (1, 16)).index_fill(1, torch.tensor([0]), 0)

    report = failure(check_lm, wrap, partial(models.Transformer, 16, 1), inputs)
    (finding,) = report.findings
    assert (finding.cause, finding.detail) == ("unknown", "only row 0 is wrong")
    assert report.origin.module == "layers.0"


def test_one_shard_that_is_not_zeroed():
    def wrap(model, ctx):
        optimizer = ADAM(p.fsdp2(model).parameters())
        if ctx.rank:
            optimizer.zero_grad = lambda: None
        return gp.Setup(model, optimizer=optimizer)

    first = failure(check_mlp, wrap).findings[0]
    assert (first.cause, first.ranks) == ("not_zeroed", (1,))


@pytest.mark.parametrize(
    ("wrapper", "precision", "weights", "detail"),
    [
        (FSDP2_BF16, torch.bfloat16, [[1, 1, 2, 1]] * 2, "micro-batch 2 of 4 (from 0) is counted"),
        (DDP, None, [[1] * 4, [1, 0, 1, 1]], "on data rank 1, micro-batch 1 of 4 (from 0) is lost"),
        (DDP, None, [[1.2, 0.8, 1, 1], [1, 1, 0.6, 1.4]], ""),  # as by each rank's token counts
    ],
)
def test_a_miscounted_micro_batch_is_named(wrapper, precision, weights, detail):
    def wrap(model, ctx):
        own = itertools.cycle(weights[ctx.rank])
        return gp.Setup(wrapper(model), backward=lambda loss: (loss * next(own)).backward())

    first = failure(check_mlp, wrap, accumulate=4, precision=precision).findings[0]
    assert first.cause == ("not_accumulated" if detail else "unknown") and detail in first.detail


def test_shards_whose_factors_differ_by_rounding_have_one_factor():
    halves = [Shard(WEIGHT[:24], (48, 48), (((r, r + 24),), ((0, 48),))) for r in (0, 24)]
    actual = torch.cat([0.5 * WEIGHT[:24], 0.4998 * WEIGHT[24:]])
    assert not shard_factors(actual, WEIGHT, list(enumerate(halves)))
    assert shard_factors(
        actual * torch.arange(3, 5).repeat_interleave(24)[:, None], WEIGHT, list(enumerate(halves))
    )


def test_a_wrong_learning_rate_reads_as_both_sides_values():
    def wrap(model):
        return gp.Setup(DDP(model), optimizer=partial(SGD, lr=0.3))

    text = " ".join(str(failure(check_mlp, wrap, optim=SGD)).split())
    assert "lr is 0.3 on the ranks and 0.1 in the reference" in text
    assert "last places" not in text and "Usually another learning rate" in text


def test_a_step_that_clips_by_value_has_no_factor():
    def step(model, optimizer):
        nn.utils.clip_grad_value_(model.parameters(), 1e-3)
        optimizer.step()

    report = failure(check_mlp, lambda model: gp.Setup(DDP(model), step=step))
    assert {finding.cause for finding in report.findings} == {"unknown"}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("stage", "cause", "word"),
    [
        ("after_backward", "scaled", "clipping"),
        ("grad", "scaled", "a sum where a mean is due"),
        ("grad", "replicas_differ", "sync"),
        ("forward", "unknown", "compare its forward"),
        ("setup", "replicas_differ", "seed"),
        ("result", "unknown", "DistributedSampler"),
        ("loss", "of_a_later_release", "origin"),
    ],
)
def test_advice_fits_the_stage(stage, cause, word):
    assert word in advice_for(stage, cause, ["micro-batches"])
    assert set(BY_STAGE) <= set(STAGES) and set(BY_STAGE[stage]) <= set(ADVICE)
