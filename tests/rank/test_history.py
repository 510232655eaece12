import pytest

from nbdist.rank.history import CELLS_KEPT

LEFT = """
import executing, inspect, linecache
word = 'forget' + 'table'
trees = [vars(it).get('__source_cache_with_lines', {}) for it in executing.Source.__subclasses__()]
inputs = [value for name, value in globals().items() if name.startswith('_i')]
print([word in str(it) for it in (linecache.cache, trees, In, inputs)])
print(inspect.getsource(lasting).strip())
"""


@pytest.mark.slow
def test_old_cells_are_forgotten_but_for_the_source_of_their_functions(local):
    local.on_ranks("def lasting(): pass", "--ranks 0")
    local.fail("%distributed --ranks 0 raise ValueError('forgettable')")
    assert local.on_ranks(LEFT, "--ranks 0").lines[0] == f"[rank 0] {[True] * 4}"

    for _ in range(CELLS_KEPT):
        local.on_ranks("pass", "--ranks 0")

    assert local.on_ranks(LEFT, "--ranks 0").lines == [
        f"[rank 0] {[False] * 4}",
        "[rank 0] def lasting(): pass",
    ]
