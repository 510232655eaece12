"""Builds Windows CPython with torch, for Wine, in the user's cache folder.

    python tests/support/build_windows.py 2.13.0 2.8.0

Needs only the standard library, so that CI can start it while the project is still installing.
The interpreter, its libraries and the Wine prefix exist once; each torch adds only itself.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nbdist-windows-python"
PYTHON_VERSION = "3.11"
TORCH_NEEDS = [
    "fsspec",
    "jinja2",
    "networkx",
    "setuptools",
    "sympy",
    "typing-extensions",
]
TESTS_NEED = ["matplotlib", "python-etcd", "tqdm"]
WITHOUT_DEPENDENCIES = ["accelerate", "peft"]  # They would fetch another torch.


def obstacle() -> str | None:
    """What this machine lacks for the build, if anything."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "x86-64 Linux"
    tools = "wine", "micromamba", "ld"
    return " and ".join(tool for tool in tools if not shutil.which(tool)) or None


def download(torch_version: str) -> None:
    """Fetch everything. This part needs no Wine."""
    libraries = _libraries()
    _once("uv", _install_uv)
    with ThreadPoolExecutor() as pool:
        torch = pool.submit(_once, f"torch-{torch_version}", lambda: _install_torch(torch_version))
        _once("python", _install_python)
        _once(
            "libraries",
            lambda: _install_packages(CACHE / "python/Lib/site-packages", *libraries),
            recipe=" ".join(libraries),
        )
        _once("transformers", _install_transformers)
        torch.result()


def build(torch_version: str) -> Path:
    """The launcher for this checkout and this torch, after building whatever is missing."""
    download(torch_version)
    checkout_id = hashlib.sha256(os.fsencode(CHECKOUT)).hexdigest()[:8]
    launcher = CACHE / f"python-{torch_version}-{checkout_id}"
    _once(
        launcher.name,
        lambda: write_launcher(launcher, torch_version, CHECKOUT),
        recipe=_launcher_text(torch_version, CHECKOUT),
    )
    _once("bcryptprimitives", _link_bcryptprimitives)
    (CACHE / "wine").mkdir(exist_ok=True)
    # The first start makes the Wine prefix and compiles the slowest imports.
    warm_up = "import ipykernel.kernelapp, torch._dynamo, torch.distributed"
    # Through sh: another thread's new child may hold the launcher open, and so forbid its exec.
    _once(f"first-start-{torch_version}", lambda: _run("sh", launcher, "-c", warm_up))
    return launcher


def write_launcher(launcher: Path, torch_version: str, source: Path) -> None:
    """`source` is the folder from which that Python imports nbdist."""
    launcher.write_text(_launcher_text(torch_version, source))
    launcher.chmod(0o755)


def _launcher_text(torch_version: str, source: Path) -> str:
    command = [CHECKOUT / "tests/support/wine-python.sh", CACHE, _torch_folder(torch_version)]
    return f'#!/bin/sh\nexec bash {shlex.join(map(str, [*command, source]))} "$@"\n'


def _once(step: str, action: Callable[[], None], recipe: str = "") -> None:
    """Do `action` unless it was done to this recipe. Other builders wait for it."""
    import fcntl  # Not at the top: tests import this module on Windows too, to skip.

    stamp = CACHE / "steps" / f"{step}.done"
    stamp.parent.mkdir(parents=True, exist_ok=True)
    with open(stamp.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != recipe:
            action()
            stamp.write_text(recipe)


def _libraries() -> list[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    ours = [line for line in project["dependencies"] if not line.startswith("torch")]
    return [*ours, *TORCH_NEEDS, *TESTS_NEED]


def _torch_folder(version: str) -> Path:
    return CACHE / f"torch-{version}"


def _install_uv() -> None:
    _run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", CACHE / "uv", "uv")


def _install_python() -> None:
    folder = CACHE / "python"
    shutil.rmtree(folder, ignore_errors=True)
    _run(
        *("micromamba", "create", "--yes", "--prefix", folder, "--platform", "win-64"),
        *("--override-channels", "--channel", "conda-forge", f"python={PYTHON_VERSION}"),
    )
    # pip lands in a Unix-style lib/, which Wine would confuse with Lib/.
    for unix_folder in ("lib", "bin"):
        shutil.rmtree(folder / unix_folder, ignore_errors=True)


def _install_torch(version: str) -> None:
    folder = _torch_folder(version)
    shutil.rmtree(folder, ignore_errors=True)
    _install_packages(folder, "--no-deps", f"torch=={version}")
    # Most of the wheel serves only to compile extensions.
    shutil.rmtree(folder / "torch/include")
    for static_library in (folder / "torch/lib").glob("*.lib"):
        static_library.unlink()


def _install_transformers() -> None:
    folder = CACHE / "python/Lib/site-packages"
    _install_packages(folder, "transformers")
    _install_packages(folder, "--no-deps", *WITHOUT_DEPENDENCIES)


def _link_bcryptprimitives() -> None:
    """Wine 8 lacks the DLL from which Rust, and so safetensors, takes random numbers."""
    exports = CACHE / "bcryptprimitives.def"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    library = CACHE / "python/bcryptprimitives.dll"
    _run("ld", "-m", "i386pep", "--shared", "--entry", "0", "-o", library, exports)


def _install_packages(folder: Path, *arguments: str) -> None:
    # uv, unlike pip, evaluates dependency markers for the target platform.
    _run(
        *(CACHE / "uv/bin/uv", "pip", "install", "--no-cache", "--python", sys.executable),
        *("--python-platform", "x86_64-pc-windows-msvc", "--python-version", PYTHON_VERSION),
        *("--target", folder, *arguments),
    )


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def main(arguments: list[str]) -> None:
    versions = [word for word in arguments if word != "--download-only"]
    action = download if "--download-only" in arguments else build
    with ThreadPoolExecutor() as pool:
        for version, launcher in zip(versions, pool.map(action, versions), strict=True):
            print(f"torch {version} for Windows: {launcher or 'downloaded'}")


if __name__ == "__main__":
    main(sys.argv[1:])
