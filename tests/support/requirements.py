"""What a test needs from the machine that runs it."""

import os

import pytest


def require(condition: object, reason: str) -> None:
    """Skip where the need is not met, except in CI, where a skip would hide a missing install."""
    if condition:
        return
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI may not skip this test: {reason}", pytrace=False)
    pytest.skip(reason)
