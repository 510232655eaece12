from types import SimpleNamespace

import pynvml
import pytest

from nbdist.machine.gpus import Gpu, cuda_build, cuda_install_command, gpus, visible_positions

UUIDS = ["GPU-aa11", "GPU-aa22", "GPU-bb33"]


def failing(code):
    def query(*arguments):
        raise pynvml.NVMLError(code)

    return query


@pytest.fixture
def driver(monkeypatch):
    """Stands in for NVML with three cards, whose handles are their positions."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(UUIDS),
        "nvmlDeviceGetHandleByIndex": lambda position: position,
        "nvmlDeviceGetUUID": lambda card: UUIDS[card],
        "nvmlDeviceGetName": lambda card: f"card {card}",
        "nvmlDeviceGetUtilizationRates": lambda card: SimpleNamespace(gpu=10 * card),
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(used=card, total=8),
        "nvmlDeviceGetCudaComputeCapability": lambda card: (7, 5),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)


@pytest.mark.parametrize(
    ("setting", "positions"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2, 0", [2, 0]),
        ("1,7,0", [1]),
        ("0,0", []),
        ("GPU-b,GPU-aa1", [2, 0]),
        ("GPU-aa", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, positions):
    assert visible_positions(setting, UUIDS) == positions


def test_visible_cards_are_numbered_from_zero(driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")

    assert gpus() == [Gpu(0, "card 2", load=20, memory_used=2, memory_total=8, capability=(7, 5))]


def test_a_card_that_hides_its_load_is_still_listed(driver, monkeypatch):
    unsupported = failing(pynvml.NVML_ERROR_NOT_SUPPORTED)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", unsupported)

    assert [gpu.load for gpu in gpus()] == [0, 0, 0]


def test_no_driver_means_no_cards_and_no_noise(monkeypatch, capfd):
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))

    assert gpus() == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("torch_version", "capability", "build"),
    [("2.13.0", (7, 5), "cu126"), ("2.7.1", (12, 0), "cu128"), ("2.13.0", (12, 0), "cu130")],
)
def test_the_cuda_build_suits_the_card(torch_version, capability, build):
    assert cuda_build(torch_version, capability) == build


def test_the_install_command_names_the_build_so_that_pip_replaces_a_cpu_torch(driver):
    assert cuda_install_command().endswith(
        "+cu126 --index-url https://download.pytorch.org/whl/cu126"
    )
