"""The manual says what the code does."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import gradparity as gp
from gradparity._diagnosis.advice import ADVICE
from gradparity._findings import STAGES
from gradparity._options import CAUSES, CAVEATS, HEALTH_CHECKS

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::gradparity.ParityWarning")]

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def read(name):
    return PAGES[name].read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(name), re.MULTILINE | re.DOTALL)


def run_snippets(name):
    """Runs a page's snippets as the cells of one notebook, and then the tests that they define."""
    namespace = {"__name__": "__main__"}
    for number, block in enumerate(blocks(name, "python"), 1):
        exec(compile(block, f"<{name}, snippet {number}>", "exec"), namespace)
    for test in [value for key, value in namespace.items() if key.startswith("test_")]:
        marks = getattr(test, "pytestmark", ())
        for arguments in marks[0].args[1] if marks else [()]:
            test(*arguments)
    return namespace


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_snippets_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_snippets(name)["gp"] is gp


def test_the_readmes_failure_is_real():
    readme = run_snippets("README.md")
    shard = readme["fully_shard"]

    def forgets_the_root(model):
        shard(model[0])

    readme["fully_shard"] = forgets_the_root
    with pytest.raises(gp.ParityError) as caught:
        readme["test_fsdp"]()
    shown, real = blocks("README.md", "text")[0], f"gradparity.ParityError: {caught.value}"
    assert re.sub(r"\S+ against", "", real).startswith(re.sub(r"\S+ against", "", shown))


def test_every_public_name_field_and_argument_is_documented():
    records = (gp.Context, gp.Setup, gp.Reference, gp.Precision, gp.Options, gp.Report, gp.Finding)
    fields = [field.name for record in records for field in dataclasses.fields(record)]
    names = [*gp.__all__, *fields, *inspect.signature(gp.check_parity).parameters]
    assert [name for name in names if not re.search(rf"(`|## ){name}\b", read("api.md"))] == []


def test_every_stage_cause_and_refusal_is_explained():
    rows = re.findall(r"^\| `(\w+)` \|", read("reports.md"), re.MULTILINE)
    assert {*STAGES, *CAUSES, *CAVEATS, *HEALTH_CHECKS} <= set(rows)
    assert ADVICE.keys() == set(CAUSES)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read(name)):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target.name), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    assert name == "README.md" or f"(docs/{name})" in read("README.md")
