"""The result of one check, and how it is printed."""

import enum
import textwrap
from typing import NamedTuple

_TEXT_COLUMN = 18


class Status(enum.Enum):
    OK = "ok"
    NOTE = "note"  # Nothing was found wrong, or nothing that stops cells from running.
    FAILED = "FAILED"


class Finding(NamedTuple):
    status: Status
    subject: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        label = f"{self.status.value:<7}{self.subject}"
        body = textwrap.indent(f"{self.text}\n{self.remedy}".rstrip(), " " * _TEXT_COLUMN)
        return label.ljust(_TEXT_COLUMN) + body[_TEXT_COLUMN:]
