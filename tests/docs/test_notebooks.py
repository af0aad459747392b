"""The notebooks run, and were saved with their outputs.

`python tests/docs/test_notebooks.py` runs them and saves the outputs again.
"""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(notebook):
    client = NotebookClient(notebook, timeout=600, startup_timeout=300, record_timing=False)
    return client.execute(cwd=ROOT)


def outline(cell):
    """What kinds of output a cell has, which stays the same when only wording changes."""
    return [
        (output.output_type, output.get("ename"), sorted(output.get("data", ())))
        for output in cell.get("outputs", ())
        if output.get("name") != "stderr"
    ]


@pytest.fixture(scope="module")
def executed():
    """Each notebook's cells, run in turn in one kernel, so that TVM loads once."""
    cells = {path: nbformat.read(path, 4).cells for path in NOTEBOOKS}
    joined = nbformat.v4.new_notebook()
    for path, own in cells.items():
        for cell in own:
            cell.id = f"{path.stem[0]}-{cell.id}"
        joined.cells += [nbformat.v4.new_code_cell("%reset -f"), *own]
    execute(joined)
    return cells


def test_notebooks_run_and_show_what_was_saved(executed):
    assert len(NOTEBOOKS) >= 6
    for path in NOTEBOOKS:
        for saved, fresh in zip(nbformat.read(path, 4).cells, executed[path], strict=True):
            assert outline(fresh) == outline(saved), f"{path.name}:\n{saved.source}"
            errors = [kind for kind, *_ in outline(fresh) if kind == "error"]
            assert bool(errors) == ("raises-exception" in saved.metadata.get("tags", ()))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_holds_no_script_and_no_path_of_the_machine(path):
    assert not re.search(r"<script|/tmp/|/home/|site-packages", path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for path in NOTEBOOKS:
        nbformat.write(execute(nbformat.read(path, 4)), path)
