"""`nbdist doctor` from start to end."""

import json
import os
import subprocess
import sys

import pytest

from nbdist import __version__
from nbdist.cli import main
from nbdist.doctor.findings import Status
from nbdist.doctor.self_test import check_two_ranks
from nbdist.machine.folders import config_folder
from nbdist.net.pairing import new_code
from tests.doctor.doors import waiting_notebook
from tests.support.windows import windows_python


def doctor(*arguments, python=sys.executable):
    command = [python, "-m", "nbdist", "doctor", *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.fixture
def without_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_a_healthy_machine_passes_and_its_report_holds_no_secret(port, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    with waiting_notebook("127.0.0.1", port) as invitation:
        result = doctor(f"127.0.0.1:{port}", "--code", invitation.code)

    report = result.stdout + result.stderr
    assert result.returncode == 0, report
    assert "ok     Pairing    The code is right" in report
    assert "ok     Two ranks  all_reduce is right on cpu." in report
    assert f"nbdist {__version__}, ipykernel" in report
    secret_key = json.loads((config_folder() / "identity.json").read_text())["secret"]
    for secret in (invitation.code, invitation.code.replace("-", ""), secret_key):
        assert secret not in report


def test_every_failure_is_counted_and_none_hides_the_next(port, without_torch):
    result = doctor(f"127.0.0.1:{port}", "--code", new_code())

    assert result.returncode == 1
    assert result.stdout.endswith("Failed: Notebook, torch.\n")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["my-mac.local"], "not a numeric IPv4 address"),
        (["127.0.0.1:65535"], "cannot use port 65535"),
        (["127.0.0.1", "--code", "ABC"], "not a pairing code"),
    ],
)
def test_bad_input_gets_one_sentence_before_any_check(arguments, complaint, capsys):
    assert main(["doctor", *arguments]) == 1

    printed, error = capsys.readouterr()
    assert (printed, error.count("\n")) == ("", 1)
    assert complaint in error


def test_ranks_that_cannot_start_fail_the_self_test(tmp_path, monkeypatch):
    (tmp_path / "ipykernel.py").write_text("raise ImportError('half installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    finding = check_two_ranks()

    assert finding.status is Status.FAILED
    assert "half installed" in finding.text
    assert "--force-reinstall ipykernel" in finding.remedy


@pytest.mark.slow
def test_windows_with_torch_2_8_is_told_about_gloo_and_still_runs_two_ranks():
    result = doctor(python=windows_python("2.8.0"))

    assert result.returncode == 0, result.stdout + result.stderr
    assert "note   Gloo       Cannot make a device" in result.stdout
    assert "python.exe -m pip install torch==2.13.0" in result.stdout
    assert "New-NetFirewallRule" in result.stdout
    assert "all_reduce is right on cpu." in result.stdout
