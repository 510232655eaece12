"""Where nbdist keeps its files. NBDIST_HOME moves them all."""

import os
from pathlib import Path

import platformdirs

from nbdist.errors import NbdistError

# On Windows, 0o700 in an administrator's shell locks the same user out of an ordinary one. There a
# folder takes its parent's rights instead, and the user's own folders are private already.
PRIVATE_MODE = 0o777 if os.name == "nt" else 0o700


def config_folder() -> Path:
    """For keys and pairings. Created on first use, for this user alone."""
    return _folder("config", platformdirs.user_config_path("nbdist", appauthor=False))


def log_folder() -> Path:
    """For logs. Created on first use, for this user alone."""
    return _folder("logs", platformdirs.user_log_path("nbdist", appauthor=False))


def updates_folder() -> Path:
    """For the copies of nbdist that notebooks have sent. Created on first use, like the others."""
    return _folder("updates", platformdirs.user_data_path("nbdist", appauthor=False) / "updates")


def maps_folder() -> Path:
    """For the items and results of unfinished maps. Created on first use, like the others."""
    return _folder("maps", platformdirs.user_data_path("nbdist", appauthor=False) / "maps")


def _folder(name: str, usual: Path) -> Path:
    home = os.environ.get("NBDIST_HOME")
    folder = Path(home).expanduser().absolute() / name if home else usual
    try:
        folder.mkdir(mode=PRIVATE_MODE, parents=True, exist_ok=True)
    except OSError as error:
        raise NbdistError(
            f"Cannot make {folder} ({error.strerror}): "
            "set NBDIST_HOME to a folder you can write to."
        ) from None
    return folder
