"""What `run.py` installs. No test has a card, so these are its decisions."""

import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

import run
from nbdist.disk.paths import OUTBOX_FOLDER
from nbdist.errors import NbdistError
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.machine import torch_build, torch_versions
from nbdist.machine.torch_versions import NEWEST, PINNED, torch_to_install

RTX_2080, RTX_5090 = (7, 5), (12, 0)


@pytest.mark.parametrize(
    ("installed", "cards", "driver", "wanted"),
    [
        (None, [RTX_2080], (12, 4), [f"torch=={PINNED}+cu126"]),
        (f"{PINNED}+cpu", [RTX_2080], (13, 0), [f"torch=={PINNED}+cu126"]),
        (f"{PINNED}+cu130", [RTX_2080], (13, 0), []),
        (f"{PINNED}+cu130", [RTX_2080], (12, 6), [f"torch=={PINNED}+cu126"]),
        (f"{PINNED}+cu126", [RTX_5090], (13, 0), [f"torch=={PINNED}+cu130"]),
        (None, [RTX_5090], (12, 8), ["torch==2.11.0+cu128"]),
        (None, [RTX_2080], (11, 8), [f"torch=={PINNED}"]),
        (None, [], None, [f"torch=={PINNED}"]),
        ("2.12.0", [], None, []),
    ],
)
def test_a_worker_gets_the_torch_for_its_card_and_keeps_one_that_suits(
    installed, cards, driver, wanted
):
    assert torch_to_install(installed, cards, driver)[:1] == wanted


@pytest.mark.parametrize(
    ("python", "cards", "driver", "wanted"),
    [
        ((3, 14), [RTX_2080], (12, 4), f"torch=={PINNED}+cu126"),
        ((3, 15), [RTX_2080], (13, 0), f"torch=={NEWEST}+cu132"),
        ((3, 15), [RTX_2080], (12, 4), f"torch=={NEWEST}"),
        ((3, 15), [], None, f"torch=={NEWEST}"),
    ],
)
def test_a_worker_gets_a_torch_that_its_python_has(monkeypatch, python, cards, driver, wanted):
    monkeypatch.setattr(torch_versions, "_PYTHON", python)

    assert torch_to_install(None, cards, driver)[0] == wanted


def test_no_advice_names_a_torch_that_this_python_lacks(monkeypatch):
    monkeypatch.setattr(torch_versions, "_PYTHON", (3, 15))

    assert f"torch=={NEWEST}" in torch_versions.install_command()
    assert f"torch=={NEWEST}+cu132" in torch_versions.cuda_install_command(PINNED)


@pytest.mark.parametrize(
    ("machine", "wanted"),
    [
        (("Windows", "AMD64", "", (3, 14)), [run.TORCH]),
        (("Windows", "AMD64", "", (3, 15)), ["torch>=2.7"]),
        (("Darwin", "arm64", "15.1", (3, 11)), [run.TORCH]),
        (("Darwin", "arm64", "15.1", (3, 15)), ["torch>=2.7"]),
        (("Darwin", "arm64", "13.6", (3, 11)), ["torch>=2.7"]),
        (("Darwin", "x86_64", "15.1", (3, 11)), []),
    ],
)
def test_an_old_mac_or_a_new_python_is_asked_for_no_torch_that_it_cannot_have(machine, wanted):
    assert run.torch_requirement(*machine) == wanted


@pytest.mark.parametrize(("intel", "advice"), [(True, "--remote"), (False, "pip install")])
def test_ranks_without_torch_say_what_to_do(monkeypatch, intel, advice):
    monkeypatch.setattr(torch_build, "find_spec", lambda name: None)
    monkeypatch.setattr(torch_build, "is_intel_mac", lambda: intel)

    with pytest.raises(NbdistError, match=advice):
        torch_build.require_torch()


def test_the_worker_command_installs_torch_before_nbdist_and_each_package_once(
    tmp_path, monkeypatch
):
    ran = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run, "VENV", tmp_path)
    monkeypatch.setattr(run, "PYTHON", Path(sys.executable))
    run.site_packages().mkdir(parents=True)
    monkeypatch.setattr(run, "in_venv", lambda *words, **_: ran.append(" ".join(words)) or 0)
    choose, work = "-c import run; run.install_torch_for_cards()", "-m nbdist worker"

    assert (run.main("worker", "--code", "CODE"), run.main("worker")) == (0, 0)

    assert ran == [
        *("-m pip install --quiet nvidia-ml-py>=12", choose, "-m pip install --quiet ."),
        *(f"{work} --code CODE", choose, work),
    ]


def test_a_worker_started_in_the_clone_works_beside_it_and_keeps_waiting_checkpoints(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(run, "ROOT", tmp_path)
    monkeypatch.chdir(tmp_path)
    Outbox(tmp_path).put("ckpt.pt", lambda file: file.write(b"weights"))

    folder = run.worker_folder()

    assert folder == tmp_path / "work"
    assert [it.read_bytes() for it in (folder / OUTBOX_FOLDER).glob("*.pt")] == [b"weights"]


def test_choosing_torch_needs_no_package_but_the_drivers(tmp_path):
    (tmp_path / "pynvml.py").write_text(Path(pynvml.__file__).read_text())
    program = "import run; run.pip_install = print; run.install_torch_for_cards()"
    bare = os.environ | {"PYTHONPATH": str(tmp_path)}

    shown = subprocess.check_output([sys.executable, "-Sc", program], cwd=run.ROOT, env=bare)

    assert b"torch" in shown


def test_the_tests_run_in_two_processes_unless_the_user_gives_arguments(monkeypatch):
    ran = []
    monkeypatch.setattr(run, "install", lambda *_: None)
    monkeypatch.setattr(run, "in_venv", lambda *words: ran.append(" ".join(words)))

    run.main("test")
    run.main("test", "tests/group")

    assert ran[0].startswith("-m pytest -n 2 --dist loadgroup")
    assert ran[1] == "-m pytest tests/group"
