"""Runs examples/notebook.ipynb in a real kernel, with a few cells added at its end."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
SLOW_CHECK = """
import os, time
from gradparity._report import progress
progress._QUIET_SECONDS = 0
{}
_ = gp.check_parity(
    Model, shard, torch.optim.AdamW, batches, steps=1, after_step=lambda model: time.sleep(0.3)
)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def run(folder):
    """The executed cells, and for each all that it ever displayed."""
    import nbformat
    from nbclient import NotebookClient

    class Client(NotebookClient):
        def process_message(self, message, cell, cell_index):
            shown[cell_index].append(message["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(message, cell, cell_index)

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    for line in ("os.environ.pop('CI', None)", "os.environ['CI'] = 'true'"):
        notebook.cells.append(nbformat.v4.new_code_cell(SLOW_CHECK.format(line)))
    shown = [[] for _ in notebook.cells]
    Client(notebook, timeout=300, resources={"metadata": {"path": str(folder)}}).execute()
    return notebook.cells, shown


def test_reports_show_themselves_as_html(run):
    outputs = [output for cell in run[0] for output in cell.get("outputs", [])]
    pages = [o.data["text/html"] for o in outputs if "text/html" in o.get("data", {})]
    assert len(pages) == 2
    assert "Parity holds" in pages[0] and "reduce_scatter" in pages[0]
    assert "Parity fails" in pages[1] and "not_reduced" in pages[1]


def test_the_notebook_saves_its_reports(run, folder):
    assert sorted(path.name for path in folder.iterdir()) == ["failure.html", "fsdp.json"]


def test_progress_shows_in_a_notebook_and_leaves_nothing(run):
    cells, shown = run
    assert any(text.startswith("gradparity: step 1 of 1") for text in shown[-2])
    assert [output.data for output in cells[-2].outputs] == [{"text/plain": ""}]


def test_a_notebook_in_ci_shows_no_progress(run):
    cells, shown = run
    assert not cells[-1].outputs and not any(shown[-1])


def test_the_stored_notebook_has_no_outputs():
    assert not any(cell.get("outputs") for cell in json.loads(NOTEBOOK.read_bytes())["cells"])
