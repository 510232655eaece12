"""Waiting for conditions, rather than for seconds."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

START_SECONDS = 120  # For processes to start and import torch, on a busy machine.
HANG_SECONDS = 120 if os.name == "nt" else 45  # Any other wait that lasts so long is a hang.
WINE_SECONDS = 240  # On busy cores, one import under Wine can take a minute.


def wait_for(predicate: Callable[[], T], what: str, timeout: float = HANG_SECONDS) -> T:
    """Return the first true value of `predicate`, or fail naming `what` never came."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout:g} s in vain for {what}.")
        time.sleep(0.02)
    return value
