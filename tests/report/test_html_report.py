import math
import re
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradparity as gp
from kit.checks import failure
from kit.reports import (
    PROBES,
    build_model,
    check,
    failing,
    not_finite,
    passing,
    qualified,
    scaling_at_step_1,
)

pytestmark = pytest.mark.cpu_only

MARKUP = "<script>alert('a' & \"b\")</script>"


def parse(report):
    """As XML, which refuses a tag left open and text left unescaped."""
    return ElementTree.fromstring(report._repr_html_())


def having(element, *classes):
    wanted = {f"gp-{name}" for name in classes}
    return [found for found in element.iter() if wanted <= set(found.get("class", "").split())]


def text_of(element):
    return "".join(element.itertext())


def cells(page, name):
    """A line of the heat map: its cells' classes, by stage."""
    [line] = [line for line in having(page, "line") if line[0].text == name]
    return {s.get("data-stage"): [cell.get("class")[3:] for cell in s] for s in line[1:]}


def opened(page):
    return [fold for fold in page.iter("details") if "open" in fold.attrib]


def test_the_verdict_and_the_cause_come_first():
    _, verdict, facts, *_ = parse(failing())
    assert verdict.text == str(failing()).splitlines()[0]
    assert text_of(facts).startswith("causescaled")
    assert having(verdict, "fails") and having(parse(passing()), "verdict", "holds")


def test_the_heat_map_marks_the_tensors_and_the_step_that_fail():
    page = parse(failing())
    assert cells(page, "2.weight")["after_backward"] == ["level0", "failed"]
    assert cells(page, "0.weight")["after_backward"] == ["level0", "level0"]
    assert cells(page, "loss")["update"] == ["absent"]
    assert [name.text for name in having(page, "failing")] == ["2.weight", "2.bias"]


def test_collectives_that_disagree_are_marked_too():
    finding = replace(failing().findings[0], stage="collectives", name="all_reduce 4")
    page = parse(replace(failing(), findings=[finding], losses=[1.0], reference_losses=[1.0]))
    assert cells(page, "all_reduce 4")["collectives"] == ["failed"]
    assert "The check ended in its first step." in text_of(page)


def test_the_loss_has_columns_of_its_own():
    line = cells(parse(passing()), "loss")
    assert "absent" not in line["loss"] and set(line["grad"]) == {"absent"}


def test_caveats_and_all_exemptions_are_on_the_page_as_text():
    page = parse(qualified(MARKUP))
    [verdict] = having(page, "verdict", "wary")
    assert "depends_on_split" in verdict.text
    facts = text_of(having(page, "facts")[0])
    assert facts.count(MARKUP) == 7 and "kind4" in facts and "all noise" in facts


def test_a_cell_is_shaded_by_its_error_over_its_tolerance():
    first = passing().comparisons[0]
    errors = [0, 0.01, 0.1, 0.9, 2, 2.1, math.nan]
    comparisons = [
        replace(first, stage="grad", step=step, error=error, tolerance=2)
        for step, error in enumerate(errors)
    ]
    page = parse(replace(passing(), comparisons=comparisons))
    assert cells(page, first.name)["grad"] == [*(f"level{n}" for n in range(5)), "failed", "failed"]


def test_a_failure_that_is_not_a_number_is_marked_too():
    def freeze(model):
        model[0].bias.requires_grad_(False)
        return DistributedDataParallel(model)

    assert cells(parse(failure(check, freeze)), "0.bias") == {"setup": ["failed"]}


def test_a_thousand_parameters_fold_around_the_one_that_fails():
    def at(block, records):
        own = (record for record in records if record.name.startswith("2."))
        return [replace(record, name=f"{block}{record.name[1:]}") for record in own]

    right = [replace(comparison, error=0.0) for comparison in failing().comparisons]
    comparisons = [comparison for block in range(500) for comparison in at(block, right)]
    report = replace(failing(), comparisons=comparisons, findings=at(499, failing().findings))
    page = parse(report := replace(report, sharding=[], collectives=[]))
    [group] = opened(page)
    assert [name.text for name in having(group, "failing")][1:] == ["499.weight", "499.bias"]
    assert len(having(page, "member")) == 1000
    visible = len(having(page, "line")) - 1000 + len(having(group, "member"))
    assert visible < 80
    assert len(report._repr_html_()) < 1_000_000


def test_many_steps_share_columns_and_the_worst_shows():
    first = replace(passing().comparisons[0], stage="grad", tolerance=1)
    comparisons = [replace(first, step=step, error=0.9 * (step == 777)) for step in range(1000)]
    page = parse(replace(passing(), comparisons=comparisons))
    shades = cells(page, first.name)["grad"]
    assert len(shades) < 40 and shades.count("level4") == 1
    assert any("step 777" in cell.get("title", "") for cell in having(page, "level4"))


def test_both_loss_curves_are_drawn_to_one_scale():
    losses = [3.0, 2.0, 1.0]
    page = parse(replace(passing(), losses=losses, reference_losses=losses[::-1], comparisons=[]))
    reference, ranks = (
        [float(point.split(",")[1]) for point in curve.get("points").split()]
        for curve in page.iter("polyline")
    )
    assert ranks == reference[::-1] and ranks[0] < ranks[1] < ranks[2]  # y grows downwards
    assert "at most 2 apart, at step 0" in text_of(page)


def test_losses_that_were_judged_equal_are_said_to_coincide():
    losses = [loss + 1e-12 for loss in failing().losses]  # below the last place of float32
    assert "The curves coincide." in text_of(parse(replace(failing(), losses=losses)))


def test_losses_that_differ_by_rounding_are_drawn_together():
    page = parse(replace(passing(), losses=[0.5 + 1e-9], reference_losses=[0.5]))
    assert len({dot.get("cy") for dot in page.iter("circle")}) == 1
    [chart] = having(page, "chart")
    ticks = [text.text for text in chart.iter("text") if text.get("text-anchor") == "end"]
    assert len(set(ticks)) == len(ticks) == 3


@pytest.mark.parametrize("losses", [[1.0], [1.0, 1.0], [1e308, -1e308], [1.0, math.inf, 2.0]])
def test_any_losses_land_inside_the_chart(losses):
    page = parse(replace(passing(), losses=losses, reference_losses=losses))
    dots = list(page.iter("circle"))
    assert len(dots) == 2 * sum(map(math.isfinite, losses))
    assert all(0 < float(dot.get("cx")) < 640 and 0 < float(dot.get("cy")) < 190 for dot in dots)


def test_a_loss_that_cannot_be_drawn_is_mentioned():
    assert "No finite loss from the ranks at step 0" in text_of(parse(not_finite()))


def test_the_timeline_has_each_ranks_events_in_order():
    [last_step] = opened(parse(passing()))
    tracks = having(last_step, "track")
    assert len(tracks) == 2
    for track, collectives, sharding in zip(
        tracks, passing().collectives, passing().sharding, strict=True
    ):
        bars = sorted(track.iter("g"), key=lambda bar: float(bar[1].get("x")))
        kinds = [bar[0].text.split()[0] for bar in bars if "kind" in bar[1].get("class")]
        units = [bar[0].text.split(",")[0] for bar in bars if having(bar, "unit")]
        assert kinds == [event.kind for event in collectives if event.step == 2]
        assert units == [e.module or "root" for e in sharding if (e.step, e.kind) == (2, "unshard")]
        assert len(kinds) > 3 and len(units) > 2


def test_the_timeline_shows_ranks_that_disagree():
    def reduce_apart(model, ctx):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if ctx.rank else dist.ReduceOp.SUM)

    def wrap(model):
        return gp.Setup(DistributedDataParallel(model), after_backward=reduce_apart)

    [step] = opened(parse(failure(check, wrap, probes=["collectives"])))
    assert ["(max)" in text_of(track) for track in having(step, "track")] == [False, True]


def test_a_long_timeline_says_what_it_leaves_out():
    event = passing().collectives[0][-1]
    events = [replace(event, step=i // 5000, index=i, waited_at=None) for i in range(15000)]
    page = parse(replace(passing(), collectives=[events, []], sharding=[[], []]))
    for remark in ("Left out for size: 2 steps", "first 3,000 of 5,000", "rank 1: no events"):
        assert remark in text_of(page)


def test_without_probes_the_timeline_says_how_to_get_one():
    assert 'probes=["sharding", "collectives"]' in text_of(parse(not_finite()))


def test_users_text_stays_text(tmp_path):
    def builder():
        model = nn.Sequential()
        model.add_module(MARKUP, build_model())
        return model

    def shard_inner(model):
        fully_shard(model[0])
        return fully_shard(model)

    report = failure(partial(check, probes=PROBES), scaling_at_step_1(2, shard_inner), builder)
    report = replace(report, notes=[MARKUP], environment={MARKUP: MARKUP}, mesh={MARKUP: 2})
    page = parse(report)
    assert cells(page, f"{MARKUP}.2.bias")["after_backward"][-1] == "failed"
    assert MARKUP in text_of(having(page, "track")[0])
    report.save(tmp_path / "report.html")
    assert "<script" not in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["report.html", "REPORT.HTM"])
def test_the_saved_page_needs_nothing_else(name, tmp_path):
    failing().save(tmp_path / name)
    page = (tmp_path / name).read_text(encoding="utf-8")
    assert page.startswith("<!DOCTYPE html>") and failing()._repr_html_() in page
    assert not re.search(r"<script|<link|\b(src|href)=|url\(|@import|https?:", page)


def test_nothing_leaks_into_a_notebook():
    page = parse(failing())
    [style] = page.iter("style")
    selectors = [s for rule in style.text.split("}")[:-1] for s in rule.split("{")[0].split(",")]
    assert len(selectors) > 20 and all(s.lstrip().startswith(".gradparity ") for s in selectors)
    assert not any("id" in element.attrib for element in page.iter())
