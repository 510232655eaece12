import json
import subprocess

import pytest

from tests.support.windows import windows_python

pytestmark = pytest.mark.slow

FACTS = """
import ctypes, json
from nbdist.machine import addresses, awake, firewall, torch_versions

def sleep_is_held_off():
    previous = ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_uint(0x80000000))
    ctypes.windll.kernel32.SetThreadExecutionState(previous)
    return bool(previous & 1)

switch, states = awake.KeepAwake(), []
for on in (True, False):
    switch.set(on)
    states.append(sleep_is_held_off())
print(json.dumps({
    "awake": states,
    "python": firewall.base_python(),
    "loopback": addresses.interface_address("localhost"),
    "install": torch_versions.cuda_install_command(),
}))
"""


def test_the_facts_hold_on_windows():
    facts = json.loads(subprocess.check_output([windows_python(), "-c", FACTS]))

    assert facts["awake"] == [True, False]
    assert facts["python"].endswith("\\python.exe")
    assert facts["loopback"] == "127.0.0.1"
    assert "python.exe -m pip install torch==2.13.0+cu" in facts["install"]
