"""Running the cells of notebooks/Ops.ipynb on a cluster that is already up."""

import json
from pathlib import Path

OPS = Path(__file__).parents[2] / "notebooks" / "Ops.ipynb"


def check_ops(notebook):
    cells = json.loads(OPS.read_bytes())["cells"]  # nbformat takes seconds to import.
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    lifecycle = ("%dist_init", "%dist_shutdown")
    shown = ""
    for source in sources:
        lines = [line for line in source.splitlines() if not line.startswith(lifecycle)]
        shown += notebook.run("\n".join(lines), timeout=240).text
    assert "[ranks 0-1] [tensor([ 0, 10, 20]), tensor([100, 110, 120])]" in shown
