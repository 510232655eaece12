"""Which versions a machine asks its installer for, and which it gives up if that fails. Pure."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from nbdist.errors import NbdistError
from nbdist.features.install.messages import NotebookVersions
from nbdist.machine.packages import allows
from nbdist.wording import without_logins

BUILT_FOR_TORCH = ("torchvision", "torchaudio")
_OF_TORCHS_BUILD = re.compile(
    r"torch|(pytorch-)?triton(-rocm|-xpu)?|cuda-(bindings|pathfinder|toolkit)"
    r"|nvidia-(cu(blas|da|dnn|fft|file|rand|solver|sparse)|nccl|nvjitlink|nvshmem|nvtx).*"
)
_PUBLISHED_TORCH = re.compile(r"2\.(\d+)\.(\d+)(\+(?:cpu|xpu|cu\d+|rocm[\d.]+))?")
# As in `a==1`, `a[extra]==1` or, merged with a machine's own constraint, `a<3,==1`.
_PINNED = re.compile(r"([\w.-]+)(?:\[[^\]]*\]|\{[^}]*\})?(?:[<>!~]=?[^\s,]+, ?)*==")
_PYTORCH_INDEX = "https://download.pytorch.org/whl"


def is_machines_own(name: str) -> bool:
    """Whether the notebook's version of this package says nothing about a machine's."""
    return name in ("nbdist", *BUILT_FOR_TORCH) or bool(_OF_TORCHS_BUILD.fullmatch(name))


def builds_for(torch: str, name: str, installed: str = "") -> list[str]:
    """The versions of torchvision or torchaudio that load beside that torch, the likeliest first.

    For a nightly or home-made torch, only the installed one is known to.
    """
    if not (published := _PUBLISHED_TORCH.fullmatch(torch)):
        return [installed] if installed else []
    minor, patch, tag = int(published[1]), int(published[2]), published[3] or ""
    # Each was built for one torch, until a release that suits all later ones too.
    if name == "torchvision":
        open_ended, own = ["0.29.1", "0.29.2"], f"0.{minor + 15}.{patch}"
        is_open = (minor, patch) >= (14, 1)
    else:
        open_ended, own = ["2.11.0", "2.11.1"], f"2.{minor}.{patch}"
        is_open = minor >= 11
    if not is_open:
        return [own + tag]
    if installed.partition("+")[2] == tag[1:] and allows(f">={open_ended[0]}", installed):
        return [installed]
    return [it + tag for it in (open_ended if minor < 15 else reversed(open_ended))]


class VersionChoice:
    """`typed` are the user's requirements, and `limits` their constraints.

    `kept` is what torch and nbdist need on this machine, and `installed` has its versions.
    """

    def __init__(
        self,
        typed: Iterable[Requirement],
        limits: Iterable[Requirement],
        kept: Iterable[Requirement],
        installed: Mapping[str, str],
        notebook: NotebookVersions,
    ) -> None:
        self._installed, self._notebook = installed, notebook
        self.requirements: list[Requirement] = []
        self._index: list[str] = []
        self.notes: list[str] = []
        self._limits: defaultdict[str, SpecifierSet] = defaultdict(SpecifierSet)
        self._kept = list(kept)
        own = {"torch", "nbdist", *filter(_OF_TORCHS_BUILD.fullmatch, map(_name, self._kept))}
        self._own = {it: [installed[it]] for it in sorted(own) if it in installed}
        for name in BUILT_FOR_TORCH:
            if builds := builds_for(installed.get("torch", ""), name, installed.get(name, "")):
                self._own[name] = builds
        for need in [*self._kept, *(it for it in limits if not is_machines_own(_name(it)))]:
            self._limits[_name(need)] &= need.specifier
        self._preferred = {
            name: version
            for name, version in notebook.versions.items()
            if name in notebook.followed or name not in installed
            if not is_machines_own(name) and name not in notebook.unpublished
            if allows(self._limits.get(name, ""), version)
        }
        for need in typed:
            self._add(need)
        self._first_preferred = dict(self._preferred)
        # Another version of a dependency is better than compiling the notebook's.
        self._as_wheels = self._dependencies().intersection(notebook.compiled)

    def _add(self, need: Requirement) -> None:
        name = _name(need)
        if name in self._own:
            own = self._own[name][0]
            if need.url or not allows(need.specifier, own):
                why = (
                    "suits this machine's torch" if name in BUILT_FOR_TORCH else "is never replaced"
                )
                self.notes.append(without_logins(f"Left out {need}: {name} {own} {why}."))
            if name in BUILT_FOR_TORCH:
                self.requirements.append(Requirement(name))
            return
        if name == "nbdist" or (is_machines_own(name) and _is_frozen(need)):
            why = "which comes with a machine's own torch or nbdist"
            self.notes.append(without_logins(f"Left out {need}, {why}."))
            return
        if name in self._notebook.unpublished and not (need.url or need.specifier):
            if name not in self._installed:
                raise NbdistError(
                    f"The notebook's {name} is from a folder or a repository, and an index may "
                    f'have another package of that name. Name its source, as in "{name} @ URL", '
                    "or a version. To use code of your own, send it with `%dist_upload`."
                )
        elif need.url or not allows(need.specifier, self._preferred.get(name, "")):
            self._preferred.pop(name, None)
        self.requirements.append(need)

    def constraints(self) -> dict[str, str]:
        """By name. They count only for packages that the requirements lead to."""
        constraints = {name: str(it) for name, it in self._limits.items() if it}
        constraints |= {name: f"=={it}" for name, it in self._preferred.items()}
        # Without a tag, == would also take a build for any CUDA.
        return constraints | {
            name: f"{'==' if '+' in it[0] or name not in BUILT_FOR_TORCH else '==='}{it[0]}"
            for name, it in self._own.items()
        }

    def torchs_build(self) -> list[str]:
        """torch, and the CUDA libraries that it has brought to this machine."""
        return list(filter(_OF_TORCHS_BUILD.fullmatch, self._own))

    def options(self) -> list[str]:
        return [*self._index, *(f"--only-binary={name}" for name in sorted(self._as_wheels))]

    def _dependencies(self) -> set[str]:
        """Those at the notebook's versions that the user did not name."""
        return self._preferred.keys() - map(_name, self.requirements)

    def relax(self, complaint: str) -> bool:
        """Give up what the installer's error names, if that may be. False if nothing changed."""
        blamed = _pinned_in(complaint)
        if dependencies := blamed & self._dependencies():
            for name in dependencies:
                del self._preferred[name]
            return True
        given_up = self._as_wheels - self._preferred.keys()
        if no_wheels := given_up & set(map(canonicalize_name, re.findall(r"[\w.-]+", complaint))):
            self._as_wheels -= no_wheels
            return True
        if not (builds := [it for it in BUILT_FOR_TORCH if it in blamed and it in self._own]):
            return False
        if (tag := self._own[builds[0]][0].partition("+")[2]) and not self._index:
            self._index = [f"--extra-index-url={_PYTORCH_INDEX}/{tag}"]
            return True
        if len(self._own[builds[0]]) > 1:
            del self._own[builds[0]][0]
            return True
        return False

    def advice(self, complaint: str) -> str:
        """For a failure that `relax` could not get round."""
        blamed, lines = _pinned_in(complaint), []
        for name in sorted(blamed & self._preferred.keys()):
            lines.append(
                f"{name} {self._preferred[name]} is the notebook's version. To take another, "
                f'name it, as in `%dist_install "{name}<{self._preferred[name]}"`.'
            )
        if kept := [
            it for it in self._kept if _name(it) in blamed - self._own.keys() and it.specifier
        ]:
            needs = ", ".join(dict.fromkeys(f"{it.name}{it.specifier}" for it in kept))
            lines.append(f"nbdist and torch need {needs} there.")
        if blamed & {*self.torchs_build(), *BUILT_FOR_TORCH} and "torch" in self._own:
            lines.append(
                f"This machine's torch {self._own['torch'][0]} is never replaced: name versions "
                "that suit it."
            )
        return "\n".join(lines)

    def unlike_the_notebook(self, versions: Mapping[str, str]) -> list[str]:
        """Notes on those of these that had to differ from the notebook's."""
        return [
            f"{name} is {versions[name]} here, as the notebook's {version} cannot be installed "
            "with these packages on this machine."
            for name, version in self._first_preferred.items()
            if name in versions and not allows(f"=={version}", versions[name])
        ]


def _name(need: Requirement) -> str:
    return canonicalize_name(need.name)


def _is_frozen(need: Requirement) -> bool:
    """As `pip freeze` lists the parts of another machine's torch."""
    return any(it.operator == "==" for it in need.specifier)


def _pinned_in(complaint: str) -> set[str]:
    return {canonicalize_name(it) for it in _PINNED.findall(complaint)}
