"""The teaching notebooks run from top to bottom, and are committed with clean, real outputs."""

import re

import nbformat
import pytest

from notebooks.refresh import FOLDER, WIDGET, check_anonymous, execute
from tests.support import simulated_cuda
from tests.support.pictures import SVG, drawn_values

NAMES = ["Ops", "Training", "Debugging", "Faster", "FineTuning", "Spread"]


@pytest.fixture(params=["auto", pytest.param("simulated CUDA", marks=pytest.mark.slow)])
def run_notebook(request, tmp_path, monkeypatch):
    simulated = request.param != "auto"
    for variable, value in (simulated_cuda.environment(1) if simulated else {}).items():
        monkeypatch.setenv(variable, value)

    def run(name, ranks=2):
        notebook = execute(FOLDER / f"{name}.ipynb", tmp_path, ranks)
        assert ("Simulated 2080" in whole_text(notebook)) == simulated
        return notebook

    return run


def text_of(cell):
    return "\n".join(
        output.get("text") or output.get("evalue") or output.get("data", {}).get("text/plain", "")
        for output in cell.get("outputs", [])
    )


def whole_text(notebook):
    return "\n".join(map(text_of, notebook.cells))


@pytest.mark.parametrize(
    ("run_notebook", "ranks"),
    [
        ("auto", 2),
        pytest.param("auto", 4, marks=pytest.mark.slow),
        pytest.param("simulated CUDA", 2, marks=pytest.mark.slow),
    ],
    indirect=["run_notebook"],
)
def test_ops_draws_every_cell_that_asks_for_it(run_notebook, ranks):
    notebook = run_notebook("Ops", ranks)

    drawn = [
        [output.data[SVG] for output in cell.outputs if SVG in output.get("data", {})]
        for cell in notebook.cells
        if re.match(r"%%distributed.*--show", cell.source)
    ]
    gathered = [str(rank * 100 + step) for rank in range(ranks) for step in (0, 10, 20)]
    assert all(drawn) and drawn_values(*drawn[0])[1] == (gathered[3:6], gathered)
    assert "[2.0, -3.0, 1.0]" in whole_text(notebook)


@pytest.mark.slow
def test_training_resumes_from_a_checkpoint_beside_the_notebook(run_notebook, tmp_path):
    text = whole_text(run_notebook("Training"))

    trained = re.search(r"Test accuracy: (\S+)", text)[1]
    assert f"Restored after epoch 5: {trained}" in text
    assert (tmp_path / "digits.pt").exists() and "unseen digits are right" in text


@pytest.mark.slow
@pytest.mark.parametrize("run_notebook", ["auto"], indirect=True)
def test_faster_learns_about_as_much_together_as_alone(run_notebook):
    text = whole_text(run_notebook("Faster"))

    alone, both = map(float, re.search(r"Alone: (\S+) .* Together: (\S+)", text).groups())
    assert text.count("100 batches in") == 6 and both < 1.1 * alone < 3


@pytest.mark.slow
def test_debugging_gets_a_diagnosis_for_each_mistake(run_notebook):
    notebook = run_notebook("Debugging")

    failing = [
        cell for cell in notebook.cells if "raises-exception" in cell.metadata.get("tags", [])
    ]
    diagnoses = [
        "without taking part",
        "wait for each other",
        "stopped at cell",
        "float32[3]",
        "int64[1]",
        "%dist_resync model",
        "died",
    ]
    for cell, diagnosis in zip(failing, diagnoses, strict=True):
        assert diagnosis in "\n".join(cell.outputs[-1].traceback)
    assert "rank 0's: hours of work on rank 0" in whole_text(notebook)


@pytest.mark.parametrize("name", NAMES)
def test_a_committed_notebook_has_outputs_and_nothing_private(name):
    path = FOLDER / f"{name}.ipynb"
    saved = path.read_text(encoding="utf-8")

    notebook = nbformat.reads(saved, as_version=4)

    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert sum(len(re.findall("(?m)^%dist_init", cell.source)) for cell in code) == 1
    assert "widgets" not in notebook.metadata and WIDGET not in saved
    assert not re.search(r"site-packages|/(tmp|home|root|Users)/|[A-Z]:\\\\", saved)
    assert len(saved) < 150_000


def test_outputs_that_name_a_folder_of_this_machine_are_not_saved(tmp_path):
    with pytest.raises(SystemExit, match="would reveal"):
        check_anonymous("Ops.ipynb", f"File {tmp_path / 'x.py'}", tmp_path)
