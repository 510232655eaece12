"""Run the notebooks, and save their real outputs in a form fit to commit.

python notebooks/refresh.py [NAME ...]    on two ranks; all notebooks unless some are named
python notebooks/refresh.py --pictures    on four ranks; saves only docs/images/*.svg

A cell tagged `docs:NAME` gives docs/images/NAME.svg. Nothing is saved that names this machine or
its folders. On Linux, `unshare` lets the run call the machine "laptop".
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent
IMAGES = FOLDER.parent / "docs" / "images"
HOST = "laptop"
WIDGET = "application/vnd.jupyter.widget-view+json"
FALLBACK = "nbdist-fallback"  # Marks the hidden copy of a widget's picture.


def execute(path: Path, folder: Path, ranks: int = 2) -> nbformat.NotebookNode:
    """Run a notebook in `folder`, on this Python. Raises if a cell fails that should not."""
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.source = re.sub(r"(?m)^%dist_init -n 2$", f"%dist_init -n {ranks}", cell.source)
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        resources={"metadata": {"path": str(folder)}},
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
    )
    manager = client.km = client.create_kernel_manager()
    manager.kernel_spec.argv[0] = sys.executable
    client.execute(cleanup_kc=True, env=os.environ | {"NBDIST_HOME": str(folder / ".nbdist")})
    return notebook


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop what a saved notebook cannot show, and what differs from one Python to the next."""
    notebook.metadata.language_info = {"name": "python"}
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        for output in cell.outputs:
            output.get("data", {}).pop(WIDGET, None)
        cell.outputs = [
            output
            for output in cell.outputs
            if output.get("data") != {}
            and FALLBACK not in output.get("data", {}).get("text/html", "")
        ]


def check_anonymous(name: str, text: str, folder: Path) -> None:
    places = (Path.home(), FOLDER.parent, Path(sys.prefix), folder)
    # A notebook is JSON, which doubles the backslashes of a Windows path.
    found = [str(it) for it in places if it != it.parent and str(it) in text.replace("\\\\", "\\")]
    host = socket.gethostname().split(".")[0]
    if host != HOST and re.search(rf"\b{re.escape(host)}\b", text):
        found.append(host)
    if found:
        sys.exit(f"{name} is not saved, because it would reveal {found[0]}. Try on Linux.")


def pictures(notebook: nbformat.NotebookNode) -> dict[Path, str]:
    return {
        IMAGES / f"{tag.removeprefix('docs:')}.svg": output.data["image/svg+xml"] + "\n"
        for cell in notebook.cells
        for tag in cell.metadata.get("tags", [])
        for output in cell.get("outputs", [])
        if tag.startswith("docs:") and "image/svg+xml" in output.get("data", {})
    }


def rerun_under_plain_name() -> None:
    """In a namespace of its own, so the machine itself keeps its name."""
    if socket.gethostname() == HOST or not shutil.which("unshare"):
        return
    unshare = ["unshare", "--uts", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
        rename = ["sh", "-c", f'hostname {HOST} && exec "$@"', "sh"]
        os.execvp("unshare", [*unshare, *rename, sys.executable, *sys.argv])


def main(*arguments: str) -> None:
    known = {path.stem: path for path in sorted(FOLDER.glob("*.ipynb"))}
    for_docs = arguments == ("--pictures",)
    names = [] if for_docs else [Path(name).stem for name in arguments]
    if not known.keys() >= set(names):
        sys.exit(__doc__)
    rerun_under_plain_name()
    for path in (known[name] for name in names or known):
        if for_docs and '"docs:' not in path.read_text(encoding="utf-8"):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            notebook = execute(path, Path(scratch), ranks=4 if for_docs else 2)
        tidy(notebook)
        files = pictures(notebook) if for_docs else {path: nbformat.writes(notebook) + "\n"}
        for target, text in files.items():
            check_anonymous(target.name, text, Path(scratch))
            target.parent.mkdir(exist_ok=True)
            target.write_text(text, encoding="utf-8", newline="\n")
            print(f"Saved {target.name}, {len(text) // 1024} KiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
