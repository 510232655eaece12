import pytest

from nbdist.agent.rank_process import split_markers


@pytest.mark.parametrize("cut", range(14))
def test_an_end_marker_is_found_wherever_a_read_splits_it(cut):
    marker, data = b"\0mark\1", b"ab\0c\0mark\1def"

    first, count, held = split_markers(data[:cut], marker)
    second, more, held = split_markers(held + data[cut:], marker)

    assert (first + second, count + more, held) == (b"ab\0cdef", 1, b"")
