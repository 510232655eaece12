"""What a line and its requirements files ask for."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from nbdist.errors import NbdistError
from nbdist.features.install.messages import Wanted
from nbdist.wording import without_logins

_URL = re.compile(r"(git\+\w+|https?)://\S+")
_OPTION = re.compile(r"(--[a-z-]+|-[a-z])(?:\s*=\s*|\s*)(.*)")
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
}
# Both installers know all of these.
_WITH_URL = ("--index-url", "--extra-index-url", "--find-links")
_WITH_WORD = ("--trusted-host", "--only-binary", "--no-binary")
_SWITCHES = ("--pre", "--no-index")
_OF_NO_EFFECT = ("--prefer-binary", "--require-hashes", "--use-feature")
_HASH = re.compile(r"\s+--hash[= ]\S+")
_VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
_OWN_CODE = "To use code of your own on the PCs, send it with `%dist_upload`."


def read_wanted(packages: Iterable[str], files: Iterable[str | Path]) -> tuple[Wanted, list[str]]:
    """With notes for the user."""
    reader = _WantedReader()
    try:
        for package in packages:
            if package.endswith((".txt", ".in")) and not re.search(r"[@:=<>]", package):
                raise NbdistError(f"To install what {package} lists, write -r before it.")
            reader.add(package.strip(), "")
        for file in files:
            reader.read(Path(os.fspath(file).replace("\\", "/")).expanduser(), "", (), False)
    except NbdistError as error:
        raise NbdistError(without_logins(str(error))) from None
    return reader.wanted, list(dict.fromkeys(reader.notes))


def join_words(words: Iterable[str]) -> list[str]:
    """One for each package, even if it was typed as `peft >= 0.10, transformers`."""
    packages: list[str] = []
    for word in words:
        if packages and (re.match(r"[<>=!~@;,\[]", word) or re.search(r"[<>=@;]$", packages[-1])):
            packages[-1] += f" {word}"
        else:
            packages.append(word)
    return [it.rstrip(", ") for it in packages]


class _WantedReader:
    def __init__(self) -> None:
        self.wanted = Wanted()
        self.notes: list[str] = []

    def add(self, text: str, where: str, is_constraint: bool = False) -> None:
        if _URL.fullmatch(text):
            self.wanted.urls.append(text)
            return
        if re.fullmatch(r"\.+(\[.*\])?|[^@;]*([/\\].*|\.whl|\.zip|\.tar\.gz)", text):
            raise NbdistError(
                f"{where}{text} is a path, and the machines install only from an index or a URL. "
                f"{_OWN_CODE}"
            )
        try:
            need = Requirement(" ".join(text.split()))  # A URL must not carry a second line.
        except InvalidRequirement:
            raise NbdistError(
                f"{where}{text!r} does not name a package: write it as in peft, peft==0.17.1 or "
                '"transformers[torch]>=4.50".'
            ) from None
        (self.wanted.constraints if is_constraint else self.wanted.requirements).append(str(need))

    def read(self, file: Path, where: str, within: tuple[Path, ...], is_constraint: bool) -> None:
        try:
            data = file.read_bytes()
        except OSError as error:
            raise NbdistError(
                f"{where}Cannot read {file} on the notebook's machine ({error.strerror}): "
                "check the path."
            ) from None
        if file.resolve() in within:
            return
        for number, line in _lines(data.decode(json.detect_encoding(data), "replace")):
            where = f"{file}, line {number}: "
            line = _VARIABLE.sub(lambda it: os.environ.get(it[1]) or it[0], line)
            if _HASH.search(line):
                self.notes.append(f"The hashes in {file} are not checked.")
            if not (option := _OPTION.fullmatch(line)):
                self.add(_HASH.sub("", line), where, is_constraint)
                continue
            name, value = _LONG_NAMES.get(option[1], option[1]), option[2].strip("\"'")
            if name in ("--requirement", "--constraint") and value:
                nested = file.parent / value.replace("\\", "/")
                limits = is_constraint or name == "--constraint"
                self.read(nested, where, (*within, file.resolve()), limits)
            else:
                self._add_option(name, value, where)

    def _add_option(self, name: str, value: str, where: str) -> None:
        if name == "--editable":
            self.add(value, where)
        elif name in _SWITCHES and not value:
            self.wanted.options.append(name)
        elif name in _WITH_URL and not _URL.fullmatch(value):
            raise NbdistError(f"{where}{name} needs a URL that every machine can reach.")
        elif name in (*_WITH_URL, *_WITH_WORD) and re.fullmatch(r"\S+", value):
            self.wanted.options.append(f"{name}={value}")
        elif name not in _OF_NO_EFFECT:
            typed = shlex.join(filter(None, [name, value]))
            raise NbdistError(f"{where}%dist_install does not take {typed}: remove that line.")


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Without comments, and with continued lines joined."""
    start, begun = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        # Files that were joined with `cat` have a byte order mark in the middle.
        line = re.sub(r"(^|\s)#.*", "", line.replace("\ufeff", "").replace("\xa0", " ")).rstrip()
        start = start if begun else number
        if line.endswith("\\"):
            begun += line[:-1]
        else:
            if whole := (begun + line).strip():
                yield start, whole
            begun = ""
