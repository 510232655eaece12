"""Tiny packages, and environments of a test's own to install them into."""

import os
import sysconfig
import venv
import zipfile
from pathlib import Path


def write_wheel(folder, release, *requires, files=None, script=None):
    """`release` is as "name 1.0". By default it has one module, which knows its `VERSION`."""
    name, version = release.replace("-", "_").split()
    about = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {it}\n" for it in requires)
    content = (files or {f"{name}/__init__.py": f"VERSION = {version!r}\n"}) | {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    if script:
        content[f"{about}/entry_points.txt"] = f"[console_scripts]\n{script}\n"
    content[f"{about}/RECORD"] = "".join(f"{it},,\n" for it in [*content, f"{about}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, data in content.items():
            wheel.writestr(file, data)
    return path


def unpack(site, *wheels):
    """Installs them, much sooner than pip would."""
    for path in wheels:
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site)


def only_index(folder):
    """The variables with which pip and uv know no packages but those in `folder`."""
    pip = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder)}
    settings = folder / "uv.toml"
    folder.mkdir(parents=True, exist_ok=True)
    settings.write_text(f"no-index = true\nno-cache = true\nfind-links = ['{folder}']\n")
    return pip | {"UV_CONFIG_FILE": str(settings)}


class Environment:
    """It has these wheels, and borrows all other packages from the tests' own, read only."""

    def __init__(self, folder, *wheels):
        venv.create(folder, symlinks=os.name != "nt")
        self.folder = folder
        self.python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (self.site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        unpack(self.site, *wheels)

    def versions(self):
        return dict(it.stem.split("-") for it in self.site.glob("*.dist-info"))

    def files(self):
        found = (it for it in self.site.rglob("*") if "__pycache__" not in it.parts)
        return {it.relative_to(self.site): it.is_file() and it.read_bytes() for it in found}
