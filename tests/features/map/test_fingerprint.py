"""`--rest` must know the same items in another process, and no others."""

import itertools
import os
import subprocess
import sys

import numpy
import torch

from nbdist.features.map.fingerprint import fingerprint

ITEMS = """
from dataclasses import dataclass
from pathlib import Path
from nbdist.features.map.fingerprint import fingerprint
@dataclass
class Trial:
    layers: set
def named(): pass
circle = []; circle.append(circle)
print(fingerprint([Trial({"a", "b", "c", "d"}), named, lambda x: x + 1, Path("a"), circle]))
"""


def test_a_restart_does_not_change_it():
    def in_a_process(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output([sys.executable, "-c", ITEMS], env=environment)

    assert in_a_process("1") == in_a_process("2")


def test_it_goes_by_value():
    word = "twice"
    assert fingerprint([word, word]) == fingerprint([word, "".join(word)])
    assert fingerprint(torch.arange(9)[3:6]) == fingerprint(torch.tensor([3, 4, 5]))
    values = [1, 1.0, "1", [1], {1}, {2}, torch.ones(2), torch.ones(1, 2), torch.zeros(2)]
    values += [numpy.ones(2), numpy.zeros(2), lambda: 1, lambda: 2, min, max]
    for first, second in itertools.combinations(values, 2):
        assert fingerprint([first, 0]) != fingerprint([second, 0])
