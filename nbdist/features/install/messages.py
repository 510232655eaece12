"""Installing is between the notebook and an agent. Libraries in use are a rank's."""

from msgspec import Struct

from nbdist.protocol.encoding import Message, Request


class Wanted(Struct, frozen=True):
    """What a line and its files ask for, checked."""

    requirements: list[str] = []
    urls: list[str] = []  # Of packages whose names were not given.
    constraints: list[str] = []
    options: list[str] = []  # For the installer, each as one argument.


class NotebookVersions(Struct, frozen=True):
    versions: dict[str, str]  # Of all its packages.
    followed: list[str]  # The wanted ones and their dependencies, which replace a machine's own.
    unpublished: list[str]  # It has these from a folder or a repository, and not from an index.
    compiled: list[str] = []  # Building one of these from source would need a compiler.


class Installed(Struct, frozen=True):
    changes: dict[str, tuple[str, str]]  # The old version, if any, and the new one.
    notes: list[str]


class InstallPackages(Request[Installed], tag="install.packages"):
    transfer: int  # Dropping it stops the installation.
    wanted: Wanted
    notebook: NotebookVersions


class GetInstallProgress(Request[str], tag="install.progress"):
    pass


class LibrariesInUse(Message, tag="install.in_use"):
    """From a rank, whenever they change."""

    versions: dict[str, str]  # As they were when it imported them.
    named: list[str]  # Those that its variables name, unlike those that other libraries import.
    outdated: dict[str, str]  # What is installed now, where it has another version loaded.


class LibrariesChecked(Struct, frozen=True):
    installed: dict[str, str]
    unaware: list[str]  # Imported libraries that can use one of the new packages.


class CheckLibraries(Request[LibrariesChecked], tag="install.check"):
    """The rank sends `LibrariesInUse` first."""

    new: list[str]
