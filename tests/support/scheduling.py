"""A pytest plugin: deals the tests to parallel processes, under `--dist loadgroup`.

A batch runs in one process, in order. Each file is a batch, unless it is named here.
"""

import pytest

# They mostly wait for timeouts and slow links, so they take one process and little of a core.
WAITING = (
    "cluster/test_a_long_cell.py",
    "cluster/test_across_hosts.py",
    "doctor/test_across_hosts.py",
    "net/test_announcing.py",
    "net/test_home_network.py",
)
# They import transformers on the shared `local` cluster, of which each process has its own.
SPREAD = ("features/spread/test_running.py", "features/spread/test_training.py")
# The tests that use one of these fixtures, or name it in a parameter, are a batch: it starts once.
SHARED = {
    "windows_pc": "Windows PC",
    "windows_pool": "Windows pools",
    "rank_pool": "pools",
    "cuda_pool": "pools",
    "one_card_pool": "pools",
    "two_card_pool": "pools",
    "device_pool": "pools",
    "one_card": "cards",
    "two_cards": "cards",
}
# The longest batches start first, so that no process is left to run one alone at the end.
LONGEST = (
    "waiting",
    "features/test_long_transfers.py",  # It needs 6 GiB, which the shared clusters take later.
    "pools",
    "features/test_libraries.py",
    "test_first_run.py",
    "cluster/test_soak.py",
    "test_notebooks.py",
    "Windows pools",
    "cluster/test_windows.py",
    "cluster/test_installs.py",
    "notebook/test_lab.py",
    "rank/test_stopping.py",
    "open_servers/test_routes.py",
    "Windows PC",
    "features/accumulation/test_trainers.py",
    "spread",
    "cards",
)


def batch_of(item):
    file = item.path.relative_to(item.config.rootpath / "tests").as_posix()
    if file in WAITING:
        return "waiting"
    if file in SPREAD:
        return "spread"
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    used = [*item.fixturenames, *(name for name in parameters if isinstance(name, str))]
    return next((batch for name, batch in SHARED.items() if name in used), file)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return (yield)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(batch_of(item)))
    result = yield
    places = {batch: place for place, batch in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(batch_of(item), len(places)))
    return result
