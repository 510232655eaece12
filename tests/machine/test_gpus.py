from types import SimpleNamespace

import pynvml
import pytest

from nbdist.machine.gpus import Gpu, gpus, visible_positions
from nbdist.machine.torch_versions import cuda_build, cuda_install_command

GTX_1080, RTX_2080, RTX_5090 = (6, 1), (7, 5), (12, 0)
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
        "nvmlSystemGetCudaDriverVersion": lambda: 13000,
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
    ("torch_version", "cards", "driver_cuda", "build"),
    [
        ("2.13.0", [RTX_2080], None, "2.13.0+cu126"),
        ("2.7.1", [RTX_5090], None, "2.7.1+cu128"),
        ("2.13.0", [RTX_5090], None, "2.13.0+cu130"),
        ("2.14.1+cpu", [RTX_2080], (13, 2), "2.14.1+cu126"),
        ("2.15.0", [RTX_2080], (13, 0), "2.15.0+cu132"),
        ("2.16.0", [RTX_2080], None, "2.16.0+cu132"),
        ("2.16.0", [RTX_2080], (12, 4), "2.14.1+cu126"),
        ("2.16.0", [GTX_1080, RTX_2080], (13, 0), "2.14.1+cu126"),
        ("2.16.0", [RTX_5090], (12, 9), "2.11.0+cu128"),
        ("3.0.0", [RTX_2080], (14, 0), "2.16.0+cu132"),
        ("2.17.0.dev20261201+cpu", [RTX_2080], None, "2.13.0+cu126"),
    ],
)
def test_the_cuda_build_exists_and_suits_cards_and_driver(torch_version, cards, driver_cuda, build):
    assert "+".join(cuda_build(torch_version, cards, driver_cuda)) == build


@pytest.mark.parametrize(
    ("cards", "driver_cuda"),
    [([(3, 5)], None), ([GTX_1080, RTX_5090], None), ([RTX_2080], (11, 4))],
)
def test_no_cuda_build_is_invented(cards, driver_cuda):
    assert cuda_build("2.13.0", cards, driver_cuda) is None


@pytest.mark.parametrize(
    ("reported", "build"),
    [(13000, "2.16.0+cu132"), (12060, "2.14.1+cu126"), (11040, "2.16.0+cu132")],
)
def test_the_install_command_asks_the_driver(driver, monkeypatch, reported, build):
    monkeypatch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: reported)

    assert f" torch=={build} " in cuda_install_command("2.16.0")


def test_the_install_command_names_the_build_so_that_pip_replaces_a_cpu_torch(driver):
    assert cuda_install_command("2.13.0").endswith(
        "+cu126 --index-url https://download.pytorch.org/whl/cu126"
    )
