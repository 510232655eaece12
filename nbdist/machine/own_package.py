"""This copy of nbdist, as data that another machine can run."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]  # The folder that holds the package.

File = tuple[str, bytes]  # Its name under ROOT, and its content.


def read_files() -> Iterator[File]:
    """In one order and with the same line ends, whichever system checked them out."""
    paths = (ROOT / "nbdist").rglob("[!.]*.py")
    for name in sorted(path.relative_to(ROOT).as_posix() for path in paths):
        yield name, (ROOT / name).read_bytes().replace(b"\r\n", b"\n")


def digest_of(files: Iterable[File]) -> str:
    digest = hashlib.sha256()
    for name, content in files:
        digest.update(b"%s\0%s\0" % (name.encode(), content))
    return digest.hexdigest()[:20]


def zip_of(files: Iterable[File]) -> bytes:
    import zipfile  # Every process imports this module, and few need these.

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            archive.writestr(name, content)
    return packed.getvalue()


def requirements() -> list[str]:
    """In a clone, pyproject.toml is newer than what pip has recorded."""
    import tomllib
    from importlib import metadata

    with suppress(OSError, KeyError, ValueError):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8-sig"))["project"]
        if project["name"] == "nbdist":
            return project["dependencies"]
    with suppress(metadata.PackageNotFoundError):
        return metadata.requires("nbdist") or []
    return []
