import pytest

from nbdist.doctor import software
from nbdist.doctor.findings import Status
from nbdist.doctor.torch_facts import TorchFacts
from nbdist.machine.folders import config_folder
from nbdist.machine.gpus import Gpu

RTX_2080 = Gpu(0, "RTX 2080", 0, 0, 0, capability=(7, 5))
RTX_4090 = Gpu(0, "RTX 4090", 0, 0, 0, capability=(8, 9))
RTX_5090 = Gpu(0, "RTX 5090", 0, 0, 0, capability=(12, 0))
CU126 = TorchFacts("2.13.0+cu126", "12.6", True, ["sm_75", "sm_86", "sm_90"])
OLD_TORCH = """
from types import SimpleNamespace as Module
__version__ = "2.6.0"
version, cuda = Module(cuda=None), Module(is_available=bool, get_arch_list=list)
"""


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import a_library_that_is_gone", "No module named 'a_library_that_is_gone'"),
        ("import os; os._exit(7)", "exit status 7"),
        (OLD_TORCH, "2.6.0 is older than 2.7"),
    ],
    ids=["incomplete", "crashing", "old"],
)
def test_an_unusable_torch_gets_the_install_command(tmp_path, monkeypatch, source, complaint):
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    [finding] = software.check_torch()

    assert finding.status is Status.FAILED
    assert complaint in finding.text
    assert "-m pip install torch==" in finding.remedy


@pytest.mark.parametrize(
    ("torch", "card", "complaint"),
    [
        (TorchFacts("2.13.0+cpu"), RTX_2080, "has no CUDA for RTX 2080"),
        (TorchFacts("2.13.0+cu130", "13.0", False), RTX_2080, "cannot start CUDA 13.0"),
        (CU126, RTX_5090, "has no code for RTX 5090"),
    ],
)
def test_a_torch_that_cannot_use_the_card_gets_the_cuda_build(torch, card, complaint):
    finding = software.judge_cuda(torch, [card])

    assert finding.status is Status.FAILED
    assert complaint in finding.text
    assert "download.pytorch.org/whl/cu" in finding.remedy


@pytest.mark.parametrize(
    ("torch", "card"),
    [
        (CU126, RTX_2080),
        (CU126, RTX_4090),
        (TorchFacts("2", "12.6", True, ["compute_90"]), RTX_5090),
    ],
)
def test_a_card_may_use_code_built_for_an_older_one(torch, card):
    assert software.judge_cuda(torch, [card]).status is Status.OK


def test_a_torch_beyond_the_tested_ones_is_noted(monkeypatch):
    monkeypatch.setattr(software, "ask_torch", lambda: TorchFacts("3.0.0+cpu"))

    finding = next(software.check_torch())

    assert finding.status is Status.NOTE
    assert "-m pip install torch==" in finding.remedy


def test_a_damaged_key_file_is_named():
    path = config_folder() / "identity.json"
    path.write_text("{")

    finding = software.check_keys()

    assert finding.status is Status.FAILED
    assert f"{path} cannot be read: delete it" in finding.text


def test_a_home_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, not a folder")
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path / "home"))

    finding = software.check_keys()

    assert finding.status is Status.FAILED
    assert "set NBDIST_HOME" in finding.text
