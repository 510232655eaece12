import pytest
import torch

from nbdist import NbdistError
from nbdist.machine import torch_build
from nbdist.machine.gpus import Gpu
from nbdist.rank import devices


def test_a_card_that_torch_cannot_use_gets_a_warning_with_the_install_command(monkeypatch):
    monkeypatch.setattr(torch_build, "gpus", lambda: [Gpu(0, "RTX 2080", 0, 0, 0)])
    if torch.version.cuda:
        pytest.skip("needs a torch that was built without CUDA")

    device, _, warning = devices.choose_device("auto", 0)

    assert device.type == "cpu"
    assert "RTX 2080 is not used" in warning
    assert "pip install" in warning
    with pytest.raises(NbdistError, match="pip install"):
        devices.choose_device("cuda", 0)
