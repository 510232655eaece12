import pytest

from nbdist import NbdistError
from nbdist.net.pairing import new_code, normalise_code


def test_a_code_is_accepted_in_any_case_and_without_dashes():
    code = new_code()

    assert normalise_code(code.lower().replace("-", "")) == normalise_code(code)
    assert normalise_code("oooo-iiii-LLLL") == "000011111111"
    with pytest.raises(NbdistError, match="not a pairing code"):
        normalise_code(code[:-1])
