"""Which versions of torch are tested, which CUDA builds exist, and how to install one."""

import re
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

from nbdist.errors import NbdistError
from nbdist.machine.gpus import driver_cuda_version, gpus
from nbdist.machine.shell import pip_install

OLDEST, PINNED, NEWEST = "2.7.1", "2.13.0", "2.16.0"

Version = tuple[int, int]

_PYTHON: Version = sys.version_info[:2]
# The first torch that each Python has on Windows.
_FIRST_TORCH = {(3, 11): "2.7.0", (3, 14): "2.9.0", (3, 15): "2.15.0"}


class _Series(NamedTuple):
    """The builds of torch for one version of CUDA. Each range includes its end."""

    cuda: Version
    first_torch: str
    last_torch: str
    oldest_card: Version
    newest_card: Version

    @property
    def tag(self) -> str:
        return "cu{}{}".format(*self.cuda)

    def suits(self, capabilities: Sequence[Version], driver: Version | None) -> bool:
        knows_cards = all(self.oldest_card <= card <= self.newest_card for card in capabilities)
        return knows_cards and (driver is None or driver[0] >= self.cuda[0])


# From RELEASE.md in PyTorch's repository, and for 2.15 on, the wheels' own requirements.
# Oldest first, since that asks least of the driver.
_SERIES = (
    _Series((12, 6), "2.7.0", "2.14.1", (5, 0), (9, 9)),
    _Series((12, 8), "2.7.0", "2.11.0", (7, 5), (12, 9)),
    _Series((13, 0), "2.9.0", "2.14.1", (7, 5), (12, 9)),
    _Series((13, 2), "2.12.0", NEWEST, (7, 5), (12, 9)),
)


class CudaBuild(NamedTuple):
    torch: str  # "2.13.0"
    tag: str  # "cu126"

    def pip_arguments(self) -> list[str]:
        # Without the suffix, pip would find the CPU build good enough.
        index = f"https://download.pytorch.org/whl/{self.tag}"
        return [f"torch=={self.torch}+{self.tag}", "--index-url", index]


def default_torch() -> str:
    """The version to install where nothing asks for another: a tested one that this Python has."""
    return PINNED if _python_has(PINNED) else NEWEST


def _python_has(torch_version: str) -> bool:
    first = _FIRST_TORCH[max(python for python in _FIRST_TORCH if python <= _PYTHON)]
    return release(torch_version) >= release(first)


def cuda_build(
    torch_version: str, capabilities: Sequence[Version], driver: Version | None = None
) -> CudaBuild | None:
    """A published build for all these cards: of that torch, or else of the nearest that has one.

    `driver` is the newest CUDA that the driver knows; it runs every build of that major version.
    None if no build suits the cards, the driver and this Python.
    """
    wanted = torch_version.partition("+")[0]
    is_published = re.fullmatch(r"\d+\.\d+\.\d+", wanted)  # Not nightly or home-made.
    if not (is_published and _python_has(wanted)):
        wanted = default_torch()
    builds = [
        CudaBuild(
            sorted([series.first_torch, wanted, series.last_torch], key=release)[1], series.tag
        )
        for series in _SERIES
        if series.suits(capabilities, driver) and _python_has(series.last_torch)
    ]
    return max(builds, key=lambda it: (it.torch == wanted, release(it.torch)), default=None)


def torch_to_install(
    installed: str | None, capabilities: Sequence[Version], driver: Version | None
) -> list[str]:
    """pip's arguments for a worker with these cards. Empty if its torch is as good as any."""
    known = [card for card in capabilities if any(card)]
    tag = (installed or "").partition("+")[2]
    if any(series.tag == tag and series.suits(known, driver) for series in _SERIES):
        return []
    if capabilities and (build := cuda_build(installed or "", known, driver)):
        return build.pip_arguments()
    return [] if installed else [f"torch=={default_torch()}"]


def release(version: str) -> tuple[int, ...]:
    """The numbers by which versions compare: (2, 13, 0) for "2.13.0+cpu"."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def needs_libuv(torch_version: str) -> bool:
    """For TCPStore. Earlier Windows builds lack libuv; from 2.16, declining it draws a warning."""
    return release(torch_version) >= (2, 16)


def cuda_install_command(version: str | None = None) -> str:
    """The pip line that gives this Python a torch with CUDA; by default, the version it has."""
    version = version or installed_torch() or default_torch()
    cards = [card.capability for card in gpus() if any(card.capability)]
    # Where nothing suits, the doctor goes on to name the driver or the card.
    build = (
        cuda_build(version, cards, driver_cuda_version())
        or cuda_build(version, cards)
        or cuda_build(version, [])
    )
    assert build
    return pip_install(*build.pip_arguments())


def install_command() -> str:
    """The pip line for the default torch: with CUDA, if this machine has a card."""
    version = default_torch()
    return cuda_install_command(version) if gpus() else pip_install(f"torch=={version}")


def installed_torch() -> str | None:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


class TorchChanged(NbdistError):
    """This torch has changed something private that nbdist uses."""
