"""Running the cells of notebooks/Ops.ipynb on a cluster that is already up."""

from pathlib import Path

import nbformat

OPS = Path(__file__).parents[2] / "notebooks" / "Ops.ipynb"


def check_ops(notebook):
    sources = [cell.source for cell in nbformat.read(OPS, 4).cells if cell.cell_type == "code"]
    lifecycle = ("%dist_init", "%dist_shutdown")
    shown = ""
    for source in sources:
        lines = [line for line in source.splitlines() if not line.startswith(lifecycle)]
        shown += notebook.run("\n".join(lines), timeout=240).text
    assert "[ranks 0-1] [tensor([ 0, 10, 20]), tensor([100, 110, 120])]" in shown
