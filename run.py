"""Set nbdist up in .venv and try it. Needs only Python 3.11 or later.

python run.py demo           run notebooks/Ops.ipynb on two local ranks and print its outputs
python run.py lab [ARGS]     open that notebook in JupyterLab
python run.py worker [ARGS]  on a PC: install the torch for its card, and run `nbdist worker ARGS`
python run.py test [ARGS]    run the tests; --all adds the slow ones, other ARGS go to pytest
python run.py bench [PARTS]  measure nbdist beside its peers; see docs/benchmarks.md
python run.py install        only install, with the tools for tests and linting
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
NOTEBOOK = ROOT / "notebooks" / "Ops.ipynb"
TORCH = "torch==2.13.0"
IN_TWO_PROCESSES = ("-n", "2", "--dist", "loadgroup", "--no-loadscope-reorder")
OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON_FOR_TORCH = (3, 14)
LONGEST_WINDOWS_ROOT = 60  # With it, the deepest folder of TORCH reaches Windows' limit.
WINDOWS_FOLDER_LIMIT = 247
# Two Pythons that print the same can use the same packages. A Mac's suffixes name no processor.
PRINT_ABI = (
    "import importlib.machinery, os, sys; "
    "print(importlib.machinery.EXTENSION_SUFFIXES, sys.platform == 'darwin' and os.uname().machine)"
)
LINK_TO_CLONE = """\
# Written by run.py: importing nbdist runs the clone's present code.
import sys
from importlib.util import module_from_spec, spec_from_file_location

spec = spec_from_file_location("nbdist", {source!a})
sys.modules["nbdist"] = module_from_spec(spec)
spec.loader.exec_module(sys.modules["nbdist"])
"""


def torch_requirement(
    system: str, machine: str, mac_version: str, python: tuple[int, int] = sys.version_info[:2]
) -> list[str]:
    """A laptop whose ranks are all remote needs no torch, so an old Mac takes what there is."""
    if (system, machine) == ("Darwin", "x86_64"):
        return []
    is_old_mac = system == "Darwin" and int(mac_version.partition(".")[0]) < 14
    return ["torch>=2.7"] if is_old_mac or python > NEWEST_PYTHON_FOR_TORCH else [TORCH]


def install(*extras: str) -> None:
    make_venv()
    torch = torch_requirement(platform.system(), platform.machine(), platform.mac_ver()[0])
    install_once(extras, *torch, f".[{','.join(extras)}]")
    link_to_clone()
    if os.name == "nt":
        in_venv("-c", "import run; run.point_to_cuda_build()")


def install_for_worker() -> None:
    """torch comes before nbdist, or pip would fetch a build that cannot use the card."""
    make_venv()
    install_once(["driver"], "nvidia-ml-py>=12")
    if status := in_venv("-c", "import run; run.install_torch_for_cards()"):
        sys.exit(status)
    install_once(["worker"], ".")
    link_to_clone()


def site_packages() -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(VENV)}))


def make_venv() -> None:
    """Unless this Python has one. Ends the program if torch will not fit into it."""
    is_ours = venv_is_of_this_python()
    if not (is_ours and any(site_packages().glob("torch-*.dist-info/RECORD"))):
        require_room_for_torch()
    if is_ours:
        # An editable install's .pth file can keep Python from starting, and so pip too.
        for editable in site_packages().glob("_*nbdist.pth"):
            editable.unlink()
        link_to_clone()  # Now, so that .venv keeps working if pip then fails.
        return
    if PYTHON.exists():
        print(".venv is another Python's, so it is replaced, with all its packages.")
    print(f"Making .venv for Python {platform.python_version()}", flush=True)
    if subprocess.call([sys.executable, "-m", "venv", "--clear", str(VENV)]):
        PYTHON.unlink(missing_ok=True)  # Or the next run would take it for a good one.
        sys.exit(
            "Could not make .venv. Close the programs that use it; "
            "on Debian or Ubuntu, install python3-venv first."
        )


def venv_is_of_this_python() -> bool:
    ours = subprocess.check_output([sys.executable, "-ISc", PRINT_ABI])
    try:
        return subprocess.check_output([PYTHON, "-ISc", PRINT_ABI]) == ours
    except (OSError, subprocess.CalledProcessError):  # There is none, or its Python was removed.
        return False


def require_room_for_torch() -> None:
    """Tries a folder as deep as torch's deepest, which pip would find only after the download."""
    name = f"path-test-{os.getpid()}".ljust(WINDOWS_FOLDER_LIMIT - LONGEST_WINDOWS_ROOT - 1, "x")
    try:
        (ROOT / name).mkdir()
        (ROOT / name).rmdir()
    except FileNotFoundError:  # Python's name for WinError 206.
        sys.exit(
            f"The path of this clone has {len(str(ROOT))} characters, and Windows can hold "
            f"torch's files only under one of {LONGEST_WINDOWS_ROOT} or fewer.\n"
            "Move the clone to a short path, such as C:\\nbdist, and run again. "
            "Or lift the limit, in PowerShell as administrator:\n"
            "  Set-ItemProperty HKLM:\\SYSTEM\\CurrentControlSet\\Control\\FileSystem "
            "LongPathsEnabled 1"
        )
    except OSError:
        pass  # An encrypted disk may limit a single name, which is no matter to torch.


def link_to_clone() -> None:
    """Replace pip's copy of nbdist with one file that imports the clone's.

    An editable install does this with a .pth file. Python skips that if iCloud has marked it as
    hidden, and 3.11 on Windows misreads a path such as C:/Users/José in it.
    """
    link = site_packages() / "nbdist" / "__init__.py"
    text = LINK_TO_CLONE.format(source=str(ROOT / "nbdist" / "__init__.py")).encode()
    if not (link.exists() and link.read_bytes() == text):
        if link.parent.exists():
            shutil.rmtree(link.parent)
        link.parent.mkdir()
        link.write_bytes(text)


def install_once(purposes: Sequence[str], *packages: str) -> None:
    """Unless that was done for these purposes and this pyproject.toml."""
    recipe = (ROOT / "pyproject.toml").read_bytes() + os.fsencode(f"{TORCH} {ROOT}")
    fingerprint = hashlib.sha256(recipe).hexdigest()
    stamps = [VENV / f"nbdist-{purpose}.installed" for purpose in purposes]
    if not all(stamp.exists() and stamp.read_text() == fingerprint for stamp in stamps):
        pip_install("--quiet", *packages)
        for stamp in stamps:
            stamp.write_text(fingerprint)


def pip_install(*arguments: str) -> None:
    print(f"pip install {' '.join(arguments)} (the first time takes a few minutes)", flush=True)
    if in_venv("-m", "pip", "install", *arguments):
        sys.exit(
            "pip could not install that; its reason is above. Mend it and run again. "
            f"If a package has no build for Python {platform.python_version()} yet, "
            "run this with an earlier Python."
        )


def in_venv(*arguments: str, folder: Path = ROOT) -> int:
    """Run the venv's Python, as if activated, and give its exit status."""
    environment = dict(os.environ, VIRTUAL_ENV=str(VENV))
    # JUPYTER_PATH puts the venv's "python3" kernel ahead of one that the user has registered.
    for name, first in (("PATH", PYTHON.parent), ("JUPYTER_PATH", VENV / "share" / "jupyter")):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
    # Ctrl+C reaches the child too, which decides: JupyterLab asks before it stops.
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call([str(PYTHON), *arguments], cwd=folder, env=environment)
    finally:
        signal.signal(signal.SIGINT, handler)


def install_torch_for_cards() -> None:
    """Runs in the venv, at every start: the card or its driver may have changed."""
    from nbdist.machine.gpus import driver_cuda_version, gpus
    from nbdist.machine.torch_build import NO_TORCH_FOR_INTEL_MACS, is_intel_mac
    from nbdist.machine.torch_versions import (
        cuda_build,
        default_torch,
        installed_torch,
        torch_to_install,
    )

    if is_intel_mac():
        sys.exit(NO_TORCH_FOR_INTEL_MACS)
    cards, driver = [card.capability for card in gpus()], driver_cuda_version()
    if cards and not cuda_build("", list(filter(any, cards)), driver):
        print(
            "No build of torch suits this card, driver and Python: "
            "try a newer driver from NVIDIA, or an earlier Python."
        )
    wanted = torch_to_install(installed_torch(), cards, driver)
    if wanted == [f"torch=={default_torch()}"]:
        wanted = torch_requirement(platform.system(), platform.machine(), platform.mac_ver()[0])
    if wanted:
        pip_install(*wanted)  # With pip's progress bar, as this may be gigabytes.


def worker_folder() -> Path:
    """Not the clone itself, where uploads and shares would mix with nbdist's own files."""
    if not ROOT.samefile("."):
        return Path.cwd()
    folder, outbox = ROOT / "work", ROOT / ".nbdist-outbox"
    folder.mkdir(exist_ok=True)
    if outbox.is_dir() and not (folder / outbox.name).exists():
        outbox.rename(folder / outbox.name)  # Checkpoints that `nbdist worker` left waiting here.
    return folder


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
    if command == "worker":
        install_for_worker()
        chosen = any(word.startswith("--w") for word in arguments)  # --workdir, however short.
        folder = Path.cwd() if chosen else worker_folder()
        return in_venv("-m", "nbdist", "worker", *arguments, folder=folder)
    if command == "test":
        install("test")
        arguments = arguments or IN_TWO_PROCESSES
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
