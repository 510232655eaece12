"""`%load_ext`, `%unload_ext` and `%reload_ext` in a real kernel."""

import pytest

from tests.support.notebook import Notebook

# Everything by which an extension can change a kernel. Functions compare by identity.
KERNEL = """
def kernel():
    shell = get_ipython()
    magics = shell.magics_manager
    state = {
        "transformers": [*shell.input_transformers_cleanup, *shell.input_transformers_post],
        "syntax trees": list(shell.ast_transformers),
        "events": {name: list(them) for name, them in shell.events.callbacks.items()},
        "magics": {kind: dict(table) for kind, table in magics.magics.items()},
        "magic groups": dict(magics.registry),
        "matchers": list(shell.Completer.custom_matchers),
        "exceptions": shell.custom_exceptions,
    }
    for owner in shell, shell.Completer, shell.kernel:
        for name, value in vars(owner).items():
            if callable(value) and hasattr(type(owner), name):
                state[f"{type(owner).__name__}.{name}"] = value
    return state

def changed():
    now = kernel()
    return sorted(name for name in found | now if found.get(name) != now.get(name))
"""
OWN_MAGIC = "get_ipython().register_magic_function(lambda _: 'mine', magic_name='dist_status')"


@pytest.fixture
def fresh(tmp_path):
    with Notebook(tmp_path, load=False) as opened:
        yield opened


def test_unloading_leaves_the_kernel_as_it_was_found(fresh):
    fresh.run("%load_ext storemagic")  # IPython loads its own magics at their first use.
    fresh.run(f"{KERNEL}\n{OWN_MAGIC}\nfound = kernel()")

    for load in ("%load_ext nbdist", "%load_ext nbdist\n%reload_ext nbdist"):
        fresh.run(load)
        while_loaded = fresh.run("changed()").text
        fresh.run("%unload_ext nbdist")

        for part in ("completions", "do_inspect", "debugger", "transformers", "events", "magics"):
            assert part in while_loaded
        assert fresh.run("changed()").text == "[]"
        assert fresh.run("%dist_status").text == "'mine'"


def test_loading_again_finds_the_running_cluster(local):
    local.on_ranks("kept_over_unload = 41")
    try:
        local.run("%unload_ext nbdist")
        assert local.run("get_ipython().find_cell_magic('distributed') is None").text == "True"
    finally:
        local.run("%load_ext nbdist")

    assert "42" in local.on_ranks("print(kept_over_unload + 1); del kept_over_unload").text
