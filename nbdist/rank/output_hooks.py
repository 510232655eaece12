"""Where a feature may take a rank's output before the cell gets it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class OutputHooks:
    """Each is offered the output in turn, until one returns True."""

    text: list[Callable[[str, str], bool]] = field(default_factory=list)  # The stream, the text.
    messages: list[Callable[[dict[str, Any]], bool]] = field(default_factory=list)  # Jupyter's.
    tracebacks: list[Callable[[BaseException, list[str]], bool]] = field(default_factory=list)
    if_too_large: str = ""  # What to do about an output that nobody can take.
