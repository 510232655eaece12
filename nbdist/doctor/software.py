"""Checks of Python, torch and the graphics card."""

import platform
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata

from nbdist import __version__
from nbdist.doctor.findings import Finding, Status
from nbdist.doctor.torch_facts import TorchFacts, ask_torch
from nbdist.errors import NbdistError
from nbdist.machine.gpus import Gpu, gpus
from nbdist.machine.torch_versions import (
    NEWEST,
    OLDEST,
    cuda_install_command,
    install_command,
    release,
)
from nbdist.net import keys
from nbdist.supervisor import at_login


def describe_python() -> Finding:
    versions = ", ".join(f"{name} {_version_of(name)}" for name in ("ipykernel", "pyzmq"))
    text = f"{platform.python_version()} on {platform.platform()}\n{sys.executable}"
    return Finding(Status.OK, "Python", f"{text}\nnbdist {__version__}, {versions}")


def check_keys() -> Finding:
    try:
        keys.identity()
        paired = len(keys.notebook_keys(""))
    except NbdistError as error:
        return Finding(Status.FAILED, "Keys", str(error))
    return Finding(Status.OK, "Keys", f"Readable. Notebooks paired with: {paired}.")


def check_at_login() -> Finding:
    if not (entry := at_login.entry()):
        return Finding(Status.OK, "At login", "No worker starts at login.")
    if pid := at_login.running_pid():
        text = f"A worker starts through {entry}, and runs as process {pid}."
        return Finding(Status.OK, "At login", f"{text}\nIts log: {at_login.log_file()}")
    return Finding(
        Status.NOTE,
        "At login",
        f"A worker should start through {entry}, and is not running.",
        f"{at_login.log_file()} may say why. `nbdist worker --at-login` sets it up again.",
    )


def check_torch() -> Iterator[Finding]:
    cards = gpus()
    install = install_command()
    try:
        facts = ask_torch()
    except NbdistError as error:
        remedy = f"Install it afresh:\n  {install} --force-reinstall"
        if platform.system() == "Windows":
            remedy += (
                "\nIf a DLL fails to load, install Microsoft's C++ runtime:"
                "\n  winget install Microsoft.VCRedist.2015+.x64"
            )
        yield Finding(Status.FAILED, "torch", f"Cannot be imported: {error}", remedy)
        return
    if release(facts.version)[:2] < release(OLDEST)[:2]:
        text = f"{facts.version} is older than 2.7."
        yield Finding(Status.FAILED, "torch", text, f"Upgrade it:\n  {install}")
        return
    if release(facts.version)[:2] > release(NEWEST)[:2]:
        text = f"{facts.version} is newer than {NEWEST}, the newest that nbdist is tested with."
        yield Finding(Status.NOTE, "torch", text, f"If ranks fail on it:\n  {install}")
    else:
        yield Finding(Status.OK, "torch", facts.version)
    yield judge_cuda(facts, cards)
    if facts.gloo_error:
        yield Finding(
            Status.NOTE,
            "Gloo",
            f"Cannot make a device: {facts.gloo_error}",
            "Cells use nbdist's own transport instead, but plain scripts cannot form a group.\n"
            f"On Windows this is a fault of torch 2.8 to 2.10. Upgrade:\n  {install}",
        )
    else:
        yield Finding(Status.OK, "Gloo", "Can make a device.")


def judge_cuda(facts: TorchFacts, cards: Sequence[Gpu]) -> Finding:
    if not cards:
        text = "No NVIDIA card is visible, so ranks use the CPU."
        if platform.system() == "Darwin":
            return Finding(Status.OK, "CUDA", text)
        remedy = "If there is one, install its driver and check CUDA_VISIBLE_DEVICES."
        return Finding(Status.NOTE, "CUDA", text, remedy)
    names = ", ".join(card.name for card in cards)
    install = f"Install the build that suits it:\n  {cuda_install_command()}"
    if facts.cuda_version is None:
        return Finding(Status.FAILED, "CUDA", f"This torch has no CUDA for {names}.", install)
    if not facts.cuda_works:
        return Finding(
            Status.FAILED,
            "CUDA",
            f"torch cannot start CUDA {facts.cuda_version} on {names}.",
            f"Update the driver (https://www.nvidia.com/drivers) and restart. Or:\n{install}",
        )
    for card in cards:
        if not any(_runs_on(card, architecture) for architecture in facts.architectures):
            text = f"This torch has no code for {card.name}: {' '.join(facts.architectures)}."
            return Finding(Status.FAILED, "CUDA", text, install)
    return Finding(Status.OK, "CUDA", f"{facts.cuda_version} on {names}")


def _runs_on(card: Gpu, architecture: str) -> bool:
    """Machine code (sm) serves its own generation; the driver compiles PTX for any later one."""
    built_for = divmod(int(re.sub(r"\D", "", architecture)), 10)
    same_generation = built_for[0] == card.capability[0]
    return built_for <= card.capability and (same_generation or architecture.startswith("compute"))


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"
