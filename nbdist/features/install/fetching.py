"""Having pip or uv work out what to install, and then install that into a folder apart."""

import json
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from nbdist.errors import NbdistError
from nbdist.machine.installer import has_pip, installer_command
from nbdist.machine.packages import Package, packages_in
from nbdist.machine.processes import ProcessTree
from nbdist.wording import without_logins

_CHECK_SECONDS = 0.1
_COMPLAINT_LINES = 25
_PROGRESS = re.compile(r"\s*(Collecting|Downloading|Building|Cloning|Processing|Installing) ")
_ERROR = re.compile(r"\s*(ERROR:|error:|\u00d7)")
_UV_PLAN = re.compile(r"\s*[+~] ([\w.-]+)(?:==(\S+))?(?: \(from (\S+)\)| @ (\S+))?")
_PLAIN_OUTPUT = {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1", "NO_COLOR": "1"}


class InstallerFailed(NbdistError):
    """Its message is the installer's own complaint."""


class Planned(NamedTuple):
    name: str
    version: str
    url: str  # If it does not come from an index.

    def __str__(self) -> str:
        return f"{self.name} @ {self.url}" if self.url else f"{self.name}==={self.version}"


class Installer:
    """It changes nothing outside `scratch`, so it can be killed at any time.

    `check` raises to stop it.
    """

    def __init__(
        self, scratch: Path, check: Callable[[], object], show: Callable[[str], object]
    ) -> None:
        self._scratch, self._check, self._show = scratch, check, show

    def plan(
        self,
        requirements: Sequence[str],
        constraints: Mapping[str, str],
        options: Sequence[str],
        unseen: Iterable[str],
    ) -> list[Planned]:
        """`unseen` are packages on PYTHONPATH, where uv does not look."""
        self._show("Choosing versions")
        self._write("limits.txt", (name + it for name, it in constraints.items()))
        arguments = ["--dry-run", "-c", "limits.txt", *options]
        if not has_pip():
            again = [f"--reinstall-package={name}" for name in unseen]
            found = map(_UV_PLAN.match, self._run(requirements, *arguments, *again))
            return [
                _planned(it[1], it[2] or "", it[3] or it[4] or "", requirements)
                for it in found
                if it
            ]
        self._run(requirements, *arguments, "--report", "plan.json")
        report = json.loads((self._scratch / "plan.json").read_bytes())
        return [
            _planned(it["metadata"]["name"], it["metadata"]["version"], _url(it), requirements)
            for it in report["install"]
        ]

    def fetch(self, plan: Sequence[Planned], options: Sequence[str]) -> list[Package]:
        self._show("Fetching")
        # Unless it ignores them, pip removes the installed versions, wherever it puts the new.
        apart = ["--ignore-installed", "--no-user", "--no-warn-script-location"] * has_pip()
        self._run(list(map(str, plan)), "--no-deps", "--prefix", "new", *apart, *options)
        # Each system has its own layout below a prefix.
        found = (self._scratch / "new").glob("**/*-packages/*.dist-info")
        folders = sorted({it.parent for it in found}, key=lambda it: len(it.parts))
        packages = {it.name: it for folder in reversed(folders) for it in packages_in(folder)}
        if lost := [it.name for it in plan if it.name not in packages]:
            raise NbdistError(
                f"The installer did not deliver {', '.join(lost)}: look for a `target` or "
                "`root` in its settings on that machine."
            )
        return [packages[it.name] for it in plan]

    def _write(self, name: str, lines: Iterable[str]) -> None:
        # Without the byte order mark, pip on Windows would read the file in the local code page.
        (self._scratch / name).write_text("".join(f"{it}\n" for it in lines), "utf-8-sig")

    def _run(self, requirements: Sequence[str], *arguments: str) -> list[str]:
        if not has_pip() and any(it.startswith("--extra-index-url") for it in arguments):
            arguments += ("--index-strategy=unsafe-best-match",)  # What that option means to pip.
        public, private, variables = _apart_from_logins(arguments)
        self._write("wanted.txt", [*private, *requirements])
        tree = ProcessTree(
            installer_command("-r", "wanted.txt", *public),
            cwd=self._scratch,
            env=os.environ | _PLAIN_OUTPUT | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        lines: list[str] = []
        reader = threading.Thread(
            target=self._read, args=[tree.process, lines], name="nbdist-installer", daemon=True
        )
        try:
            reader.start()
            while reader.is_alive():
                self._check()
                reader.join(_CHECK_SECONDS)
            status = tree.process.wait()
        finally:
            tree.end()
        if status:
            raise InstallerFailed(without_logins(_complaint(lines)))
        return lines

    def _read(self, process: "subprocess.Popen[bytes]", lines: list[str]) -> None:
        assert process.stdout
        with process.stdout as output:
            for data in output:
                lines.append(line := data.decode(errors="replace").rstrip())
                if _PROGRESS.match(line):
                    self._show(without_logins(line.strip().partition(" (from ")[0]))


def _apart_from_logins(arguments: Sequence[str]) -> tuple[list[str], list[str], dict[str, str]]:
    """Those for the command line, which all users can read; for a file; and for the environment."""
    public, private, variables = [], [], {}
    for it in arguments:
        name, _, url = it.partition("=")
        if name == "--index-url":  # In a file, it would rank otherwise among a machine's settings.
            variables = {"PIP_INDEX_URL": url, "UV_INDEX_URL": url}
        elif without_logins(it) == it:
            public.append(it)
        else:
            private.append(it)
    return public, private, variables


def _planned(name: str, version: str, url: str, requirements: Sequence[str]) -> Planned:
    """An installer's report hides the login in a URL, and fetching needs it again."""
    for login, host in re.findall(r"://([^/@\s]+@)([^/\s]+/)", " ".join(requirements)):
        if found := re.search(rf"://([^/@]+@)?{re.escape(host)}", url):
            url = url.replace(found[0], f"://{login}{host}", 1)
    return Planned(canonicalize_name(name), version, url)


def _url(entry: dict[str, Any]) -> str:
    if not entry.get("is_direct"):
        return ""
    source = entry["download_info"]
    url = source["url"]
    if repository := source.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    return f"{url}#subdirectory={source['subdirectory']}" if "subdirectory" in source else url


def _complaint(lines: list[str]) -> str:
    start = next((number for number, line in enumerate(lines) if _ERROR.match(line)), 0)
    # When the index is out of reach, pip's error says only that it found no version.
    retries = [it for it in lines[:start] if "Retrying" in it][-1:]
    text = "\n".join(it for it in lines[start:] if it.strip())
    told = text.partition("To fix this you could try to:")[0].splitlines()
    return "\n".join(retries + told[-_COMPLAINT_LINES:])
