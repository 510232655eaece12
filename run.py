"""Set nbdist up in .venv and try it. Needs only Python 3.11 or later.

python run.py demo           run notebooks/Ops.ipynb on two local ranks and print its outputs
python run.py lab [ARGS]     open that notebook in JupyterLab
python run.py test [ARGS]    run the tests; --all adds the slow ones, other ARGS go to pytest
python run.py bench [PARTS]  measure nbdist beside its peers; see docs/benchmarks.md
python run.py install        only install, with the tools for tests and linting
"""

from __future__ import annotations

import hashlib
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
NOTEBOOK = ROOT / "notebooks" / "Ops.ipynb"
TORCH = "torch==2.13.0"
OLDEST_PYTHON = (3, 11)


def install(*extras: str) -> None:
    """Make .venv and install these extras, unless that was done for this pyproject.toml."""
    recipe = (ROOT / "pyproject.toml").read_bytes() + os.fsencode(f"{TORCH} {ROOT}")
    fingerprint = hashlib.sha256(recipe).hexdigest()
    stamps = [VENV / f"nbdist-{extra}.installed" for extra in extras]
    if not PYTHON.exists():
        print("Making .venv", flush=True)
        if subprocess.call([sys.executable, "-m", "venv", "--clear", str(VENV)]):
            PYTHON.unlink(missing_ok=True)  # Or the next run would take it for a good one.
            sys.exit("Could not make .venv. On Debian or Ubuntu, install python3-venv first.")
    if not all(stamp.exists() and stamp.read_text() == fingerprint for stamp in stamps):
        print(f"Installing nbdist and {TORCH}; the first time takes a few minutes", flush=True)
        if in_venv("-m", "pip", "install", "--quiet", TORCH, "-e", f".[{','.join(extras)}]"):
            sys.exit("pip could not install nbdist; its reason is above. Mend that and run again.")
        for stamp in stamps:
            stamp.write_text(fingerprint)
    if os.name == "nt":
        in_venv("-c", "import run; run.point_to_cuda_build()")


def in_venv(*arguments: str) -> int:
    """Run the venv's Python, as if activated, and give its exit status."""
    environment = dict(os.environ, VIRTUAL_ENV=str(VENV))
    # JUPYTER_PATH puts the venv's "python3" kernel ahead of one that the user has registered.
    for name, first in (("PATH", PYTHON.parent), ("JUPYTER_PATH", VENV / "share" / "jupyter")):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    # Ctrl+C reaches the child too, which decides: JupyterLab asks before it stops.
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call([str(PYTHON), *arguments], cwd=ROOT, env=environment)
    finally:
        signal.signal(signal.SIGINT, handler)


def point_to_cuda_build() -> None:
    """Runs in the venv. On Windows, pip's default torch cannot use a GPU."""
    from importlib.metadata import version

    from nbdist.machine.gpus import gpus
    from nbdist.machine.torch_versions import cuda_install_command

    cards = gpus()
    if cards and "+cu" not in version("torch"):
        print(f"This torch cannot use your {cards[0].name}. For one that can, run in PowerShell:")
        print(f"  {cuda_install_command()}")


def print_notebook_run() -> None:
    """Runs in the venv. Executes the notebook in memory, printing each cell as it ends."""
    import nbformat
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    def print_cell(cell: nbformat.NotebookNode, **_: object) -> None:
        print("\n" + re.sub(r"(?m)^", ">>> ", cell.source))
        for output in cell.outputs:
            text = output.get("text") or output.get("data", {}).get("text/plain")
            text = text or "\n".join(output.get("traceback", []))
            if text:
                print(re.sub(r"\x1b\[[0-9;]*m", "", text).rstrip(), flush=True)

    sys.stdout.reconfigure(errors="replace")  # A pipe on Windows is not UTF-8.
    warnings.filterwarnings("ignore", "Proactor event loop")  # pyzmq on Windows; it copes.
    client = NotebookClient(
        nbformat.read(NOTEBOOK, as_version=4),
        kernel_name="python3",
        resources={"metadata": {"path": str(NOTEBOOK.parent)}},
        # Its warning about Jupyter's own loopback sockets would read as one about nbdist's link.
        extra_arguments=["--IPKernelApp.log_level=ERROR"],
        on_cell_executed=print_cell,
    )
    try:
        client.execute()
    except CellExecutionError:
        sys.exit(f"\nThat cell failed. To check this machine, run: {PYTHON} -m nbdist doctor")


def main(command: str = "", *arguments: str) -> int:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"nbdist needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if command == "demo" and not arguments:
        install("notebooks")
        return in_venv("-c", "import run; run.print_notebook_run()")
    if command == "lab":
        install("lab")
        return in_venv("-m", "jupyterlab", str(NOTEBOOK), *arguments)
    if command == "test":
        install("test")
        selection = ["-m", "slow or not slow"] if "--all" in arguments else []
        return in_venv("-m", "pytest", *selection, *(word for word in arguments if word != "--all"))
    if command == "bench":
        install("test")
        return in_venv("-m", "benchmarks", *arguments)
    if command == "install" and not arguments:
        install("test", "lint")
        return 0
    print(__doc__)
    return 0 if command in ("-h", "--help") else 2


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
