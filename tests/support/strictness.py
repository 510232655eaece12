"""A pytest plugin: nothing hangs for long, and no process lets a warning from nbdist pass."""

import os
from contextlib import contextmanager

import pytest
from pytest_timeout import get_env_settings

SLOW_SECONDS = 600  # The first test under Wine builds a Python.
FIXTURE_SECONDS = 180  # A busy machine starts a cluster slowly.


def pytest_configure(config):
    # Kernels, workers and ranks inherit this. It takes no patterns, so each module is named.
    filters = [
        "error:::" + ".".join(path.relative_to(config.rootpath).with_suffix("").parts)
        for path in (config.rootpath / "nbdist").rglob("*.py")
    ]
    # Whichever module happens to trigger a collection is blamed for others' open files.
    os.environ["PYTHONWARNINGS"] = ",".join([*filters, "ignore::ResourceWarning"])
    # No multicast on this machine's own network. A namespace's commands turn it back on.
    os.environ["NBDIST_MDNS"] = "off"


def pytest_itemcollected(item):
    if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
        item.add_marker(pytest.mark.timeout(SLOW_SECONDS))


@contextmanager
def _limit_on_fixtures(item):
    """pytest-timeout's own limit covers only the test's body."""
    settings = get_env_settings(item.config)
    if settings.timeout:
        seconds = SLOW_SECONDS if item.get_closest_marker("slow") else FIXTURE_SECONDS
        settings = settings._replace(timeout=max(seconds, settings.timeout))
        item.ihook.pytest_timeout_set_timer(item=item, settings=settings)
    try:
        yield
    finally:
        item.ihook.pytest_timeout_cancel_timer(item=item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _limit_on_fixtures(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    with _limit_on_fixtures(item):
        return (yield)
