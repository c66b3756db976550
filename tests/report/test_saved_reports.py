import codecs
import dataclasses
import json
import math
import re

import pytest
import torch

import gradparity as gp
from kit.exact import check_exact
from kit.reports import FORMAT_1, FORMAT_1_PASSED, failing, not_finite, passing, qualified

pytestmark = pytest.mark.cpu_only


def contents(report):
    """Every field, also those that `==` ignores, as text in which NaN equals itself."""
    return re.sub(r"\.0\b", "", repr(dataclasses.asdict(report)))  # 2 and 2.0 are the same number


def reloaded(report, folder):
    report.save(folder / "report.json")
    return gp.Report.load(folder / "report.json")


def load_bytes(content, folder):
    (folder / "given.json").write_bytes(content)
    return gp.Report.load(folder / "given.json")


def edited(change):
    document = json.loads(FORMAT_1.read_bytes())
    change(document)
    return json.dumps(document).encode()


@pytest.mark.parametrize("make", [passing, failing, not_finite, qualified])
def test_a_report_comes_back_whole(make, tmp_path):
    assert contents(reloaded(make(), tmp_path)) == contents(make())


def test_the_events_of_every_probe_come_back(tmp_path):
    report = reloaded(passing(), tmp_path)
    assert all(report.sharding) and all(report.collectives) and all(report.memory)
    assert report.collectives[1][-1].dtype == torch.float32


def test_numbers_that_are_not_finite_are_strict_json(tmp_path):
    losses = [math.nan, math.inf, -math.inf]
    report = reloaded(dataclasses.replace(passing(), losses=losses), tmp_path)
    assert repr(report.losses) == repr(losses)
    document = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert document["losses"] == ["NaN", "Infinity", "-Infinity"]


def test_the_file_names_its_format_torch_the_hardware_and_each_tensor(tmp_path):
    passing().save(tmp_path / "report.json")
    document = json.loads((tmp_path / "report.json").read_text())
    assert (document["format"], document["version"]) == ("gradparity-report", 2)
    assert document["environment"]["torch"] == torch.__version__
    assert document["environment"]["hardware"]
    updates = [c["digest"] for c in document["comparisons"] if c["stage"] == "update"]
    assert len(set(updates)) == 3 * 4


def test_any_text_comes_back(tmp_path):
    notes = ['größe "層"\n\\', "a lone surrogate: \udc80"]
    report = dataclasses.replace(passing(), notes=notes)
    assert reloaded(report, tmp_path).notes == notes
    report.save(tmp_path / "report.html")
    assert "層" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_file_of_format_2_opens_whole(tmp_path):
    """Release 0.2.0 wrote it. If this fails, a field has changed: raise the format's version."""
    path = FORMAT_1.with_name("format-2.json")
    reloaded(gp.Report.load(path), tmp_path)
    assert json.loads((tmp_path / "report.json").read_bytes()) == json.loads(path.read_bytes())


def test_a_file_of_format_1_opens():
    """Users have such files. Never write this one anew: make the reader cope with it."""
    report = gp.Report.load(FORMAT_1)
    first = report.findings[0]
    assert (first.stage, first.step, first.name) == ("after_backward", 1, "2.weight")
    assert (first.cause, first.ranks, first.factor) == ("scaled", (0, 1), pytest.approx(2))
    assert (report.steps, report.mesh, len(report.losses)) == (3, {"dp": 2}, 2)
    assert report.environment["torch"] == "2.13.0+cpu"
    assert report.sharding[1][0].kind == "unshard"
    assert report.collectives[1][-1].kind == "reduce_scatter"
    assert report.memory[1][-1].phase == "optimizer"
    assert str(report).startswith("Parity fails in the after_backward stage of step 1")
    assert "2.weight" in report._repr_html_()


@pytest.mark.parametrize("path", [FORMAT_1, FORMAT_1_PASSED], ids=["failed", "passed"])
def test_format_1_loses_nothing_on_its_way_to_format_2(path, tmp_path):
    reloaded(gp.Report.load(path), tmp_path)
    old, new = (json.loads(each.read_bytes()) for each in (path, tmp_path / "report.json"))
    assert {comparison.pop("resolution") for comparison in new["comparisons"]} == {None}
    assert new == old | {"version": 2, "caveats": {}, "exemptions": [], "checked": {}}


def test_a_run_that_release_0_1_0_saved_is_compared_with_new_ones():
    gp.assert_same_run(FORMAT_1_PASSED, check_exact())
    with pytest.raises(AssertionError, match="update stage of step 0: weight differs"):
        gp.assert_same_run(FORMAT_1_PASSED, check_exact(lr=2**-5))


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda text: codecs.BOM_UTF8 + text.encode(), id="bom"),
        pytest.param(lambda text: text.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(lambda text: text.replace("\n", "\r\n").encode("utf-16"), id="powershell"),
        pytest.param(lambda text: text.replace(".0,", ",").encode(), id="whole-numbers"),
        pytest.param(lambda _: edited(lambda d: d.update(added_later=1)), id="unknown-key"),
    ],
)
def test_a_file_that_another_tool_saved_reads_the_same(resave, tmp_path):
    content = resave(FORMAT_1.read_text())
    assert content != FORMAT_1.read_bytes()
    assert contents(load_bytes(content, tmp_path)) == contents(gp.Report.load(FORMAT_1))


UNREADABLE = {
    "it is empty": b" \n",
    "cut short": FORMAT_1.read_bytes()[:2000],
    "is not JSON": b"<<<<<<< HEAD\n" + FORMAT_1.read_bytes(),
    "is not utf-8 text": b'{"format": "\xff"}',
    "is HTML or XML": b"<!DOCTYPE html>",
    "not a gradparity report": b'{"version": 1}',
    "is JSON, but not": b"[1, 2]",
    "version 3, .* Upgrade gradparity": edited(lambda d: d.update(version=3, findings=None)),
    "version must be 1 or more": edited(lambda d: d.update(version="1")),
    r"Expected `array`, got `int` - at `\$.comparisons`": edited(lambda d: d.update(comparisons=3)),
    "report has no 'findings'": edited(lambda d: d.pop("findings")),
    "report has no 'checked'": edited(lambda d: d.update(version=2, caveats={}, exemptions=[])),
    "report has no 'caveats'": edited(lambda d: d.update(version=2)),
    r"findings\[1\].ranks must": edited(lambda d: d["findings"][1].update(ranks=[-1])),
    "findings.1.step has the wrong type": edited(lambda d: d["findings"][1].update(step="0")),
    r"findings\[1\].step must be a whole": edited(lambda d: d["findings"][1].update(step=-1)),
    r"findings\[1\].step": edited(lambda d: d["findings"][1].update(step="first")),
    "it compares step -1": edited(lambda d: d["comparisons"][1].update(step=-1)),
    "must be 32 hex": edited(lambda d: d["comparisons"][0].update(digest="abc")),
    "'load' is no dtype": edited(lambda d: d["collectives"][0][0].update(dtype="load")),
    r"Expected `float`.*losses\[0\]": edited(lambda d: d.update(losses=[None, 1])),
    "differ in length": edited(lambda d: d["losses"].pop()),
    "number of ranks": edited(lambda d: d["memory"].pop()),
    "but steps is 1": edited(lambda d: d.update(steps=1)),
    "listed 2 times": edited(lambda d: d["comparisons"].append(d["comparisons"][0])),
    "but has no findings": edited(lambda d: d.update(findings=[])),
}


@pytest.mark.parametrize("message", UNREADABLE)
def test_a_file_that_cannot_be_read_is_named_with_the_reason(message, tmp_path):
    with pytest.raises(ValueError, match=rf"given\.json .*{message}"):
        load_bytes(UNREADABLE[message], tmp_path)


def test_a_failed_save_names_the_path_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "taken.json").mkdir()
    for name in ("taken.json", "absent/report.json"):
        with pytest.raises(OSError) as caught:
            passing().save(tmp_path / name)
        assert caught.value.filename == str(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["taken.json"]


def test_saving_through_a_link_keeps_the_link(tmp_path):
    (tmp_path / "report.json").symlink_to(tmp_path / "stored.json")
    reloaded(passing(), tmp_path)
    assert (tmp_path / "report.json").is_symlink()
    assert gp.Report.load(tmp_path / "stored.json").passed
