"""The commands that users are told to paste."""

import shlex
from pathlib import Path

import pytest

from nbdist.machine.firewall import base_python, firewall_advice
from nbdist.machine.shell import command_line


def test_powershell_gets_a_path_with_quotes_and_dollars_as_text():
    line = command_line("Windows", "C:\\O'Neil\u2019s $HOME\\python.exe", "-m", "pip", "a,b")

    assert line == "& 'C:\\O''Neil\u2019\u2019s $HOME\\python.exe' -m pip 'a,b'"


def test_the_windows_advice_removes_blocking_rules_before_it_allows():
    _, unblock, allow = firewall_advice("Windows", r"C:\Program Files\python.exe").splitlines()

    assert r"-Program 'C:\Program Files\python.exe'" in unblock
    assert unblock.endswith("Where-Object Action -eq Block | Remove-NetFirewallRule")
    assert allow.endswith(r"-RemoteAddress LocalSubnet -Program 'C:\Program Files\python.exe'")


@pytest.mark.parametrize("python", ["/usr/bin/python3", "/Users/o'neil/$(my) tools/python"])
def test_the_mac_advice_passes_the_path_as_one_argument(python):
    commands = [shlex.split(line) for line in firewall_advice("Darwin", python).splitlines()[1:]]

    assert [command[2:] for command in commands] == [["--add", python], ["--unblockapp", python]]


def test_the_base_python_is_a_real_file_rather_than_a_venv_s_link():
    python = Path(base_python())

    assert python.is_file()
    assert not python.is_symlink()
