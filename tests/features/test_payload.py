"""Values as bytes and back, with no cluster."""

import pathlib
import threading

import numpy
import pytest
import torch

from nbdist import NbdistError
from nbdist.packing.payload import Arriving, Packed
from nbdist.transfer.copying import copy

DTYPES = ["bool", "uint8", "int64", "uint16", "float16", "bfloat16", "float8_e4m3fn", "complex64"]
GRID = torch.arange(24.0).reshape(2, 3, 4)


def carried(value):
    packed = Packed({"value": value})
    arriving = Arriving(packed.layout)
    copy(0, packed, arriving, packed.layout.size)
    return arriving.unpack()["value"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_arrives(dtype):
    sent = GRID.to(getattr(torch, dtype))

    arrived = carried(sent)

    assert arrived.dtype == sent.dtype
    assert arrived.tolist() == sent.tolist()


@pytest.mark.parametrize(
    "sent",
    [
        torch.tensor(3.5),
        torch.empty(0, 3),
        GRID[1],
        GRID[:, 1],
        GRID[1, 1:2, 2],
        GRID.permute(2, 0, 1),
        GRID[0, 0].expand(5, 4),
        torch.tensor([1 + 2j]).conj(),
        GRID[0].to_sparse(),
    ],
)
def test_every_shape_and_layout_arrives(sent):
    torch.testing.assert_close(carried(sent), sent, rtol=0, atol=0)


def test_values_larger_than_a_chunk_arrive_and_can_be_changed():
    sent = [torch.rand(400_001), numpy.random.rand(300, 501).T, b"x" * 1_500_000, torch.rand(7)]

    tensor, array, raw, small = carried(sent)

    assert torch.equal(tensor, sent[0]) and torch.equal(small, sent[3])
    assert numpy.array_equal(array, sent[1]) and array.flags.writeable
    assert raw == sent[2]
    assert tensor.resize_(500_000).shape == sent[0].resize_(500_000).shape


def test_a_slice_travels_without_the_rest():
    large = torch.zeros(1000, 1000)

    assert Packed({"rows": [large[0], large[-1]]}).layout.size < 10_000
    assert Packed({"column": large[:, 0]}).layout.size < 10_000


def test_views_of_one_tensor_still_share_memory():
    whole, row, raw = carried([GRID, GRID[1], GRID.view(torch.uint8)[0, 0, 1:]])

    whole.zero_()

    assert not row.any() and not raw.any()


def test_an_optimizer_still_trains_the_model_it_came_with():
    model = torch.nn.Linear(2, 1)
    arrived, optimizer = carried((model, torch.optim.SGD(model.parameters(), lr=1)))

    arrived(torch.ones(2)).backward()
    optimizer.step()

    assert torch.allclose(arrived.weight, model.weight - 1)


def test_a_path_arrives_as_the_other_system_s_own_kind():
    sent = pathlib.Path("data", "x.csv")

    assert carried(sent) == sent
    assert type(sent).__name__.encode() not in bytes(Packed({"path": sent}).read(0, 2**20))


def test_what_cannot_be_copied_is_found_inside_the_value():
    with pytest.raises(NbdistError, match=r"state\['guards'\]\[1\] cannot be copied.*lock"):
        Packed({"state": {"step": 1, "guards": [None, threading.Lock()]}})


def test_a_value_too_large_for_the_memory_is_refused_before_it_travels():
    layout = Packed({"x": 1}).layout
    layout.storages = [2**50]

    with pytest.raises(NbdistError, match=r"needs 1024\.0 TiB of memory"):
        Arriving(layout)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_nested_cuda_tensors_arrive_on_the_cpu(tmp_path):
    from nbdist import save

    sent = {"rows": [GRID.cuda()[:, 1]], "model": torch.nn.Linear(2, 1).cuda()}

    arrived = carried(sent)
    save(sent["rows"], tmp_path / "rows.pt")

    assert torch.equal(arrived["rows"][0], GRID[:, 1])
    assert torch.equal(arrived["model"].weight, sent["model"].weight.cpu())
    assert torch.equal(torch.load(tmp_path / "rows.pt")[0], GRID[:, 1])
