"""A `datasets.Dataset` travels as its rows, though it lies in files of the sender's."""

import shutil

import datasets
import pytest
from PIL import Image

from nbdist.packing.payload import Arriving, Packed
from nbdist.transfer.copying import copy

LOAD = """
import datasets, pathlib, shutil
datasets.disable_progress_bars()
def load(folder):
    pathlib.Path(folder).mkdir()
    pathlib.Path(folder, 'rows.csv').write_text('n\\n1\\n2\\n3\\n')
    return datasets.load_dataset('csv', data_files=f'{folder}/rows.csv', cache_dir=folder)
datasets.config.HF_HUB_OFFLINE = True
"""
VIEWS = {
    "whole": lambda it: it,
    "shuffled": lambda it: it.shuffle(0),
    "filtered": lambda it: it.filter(lambda row: row["n"] % 7 == 0),
    "sliced": lambda it: it.select(range(1500, 1510)),
    "empty": lambda it: it.filter(lambda row: False),
    "joined": lambda it: datasets.concatenate_datasets([it, it]).add_column("m", range(6000)),
    "transformed": lambda it: it.shuffle(0).with_transform(lambda rows: {"m": rows["n"]}),
    "some columns": lambda it: it.shuffle(0).with_format("numpy", columns=["n"]),
    "iterable": lambda it: it.to_iterable_dataset(3),
}


@pytest.fixture
def on_disk(tmp_path):
    rows = {"n": range(3000), "text": [f"row {n:0100}" for n in range(3000)]}
    datasets.Dataset.from_dict(rows).save_to_disk(tmp_path / "files")
    return datasets.load_from_disk(tmp_path / "files")


def carried_without(folder, value):
    packed = Packed({"value": value})
    arriving = Arriving(packed.layout)
    copy(0, packed, arriving, packed.layout.size)
    shutil.rmtree(folder, ignore_errors=True)
    return arriving.unpack()["value"]


@pytest.mark.parametrize("view", VIEWS)
def test_the_rows_arrive_where_the_files_are_missing(on_disk, tmp_path, view):
    sent = VIEWS[view](on_disk)
    rows = list(sent)

    assert list(carried_without(tmp_path / "files", sent)) == rows


def test_a_few_rows_travel_without_the_rest(on_disk):
    for few in (on_disk.select(range(10)), on_disk.shuffle(0).select(range(10))):
        assert Packed({"few": few}).layout.size < 10_000


def test_images_that_the_rows_name_by_path_arrive(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("L", (1, 1), 77).save(folder / "a.png")
    sent = datasets.Dataset.from_dict({"image": [str(folder / "a.png")]})

    arrived = carried_without(folder, sent.cast_column("image", datasets.Image()))

    assert arrived[0]["image"].getpixel((0, 0)) == 77


def test_a_loaded_dataset_is_pushed_mapped_resynced_and_pulled(remote):
    remote.run(
        f"{LOAD}splits = load('csv'); held = [splits['train']]; shutil.rmtree('csv', True)\n"
        "def add_up(part): return sum(part['n'])\n"
        "parts = [splits['train'].shard(2, at) for at in range(2)]"
    )
    remote.on_ranks(f"{LOAD}theirs = load('csv'); shutil.rmtree('csv', True)", "--ranks 1")

    remote.run("%dist_push splits held\n%dist_map add_up parts --as sums")
    remote.run("%dist_resync theirs\n%dist_pull theirs --ranks 1")

    cell = remote.on_ranks("print(*(it[:] for it in (splits['train'], *held, theirs['train'])))")
    assert cell.text == "[ranks 0-1]" + " {'n': [1, 2, 3]}" * 3
    assert remote.run("sums, theirs['train'][:]").text == "([3, 3], {'n': [1, 2, 3]})"


def test_ranks_on_the_laptop_read_its_files_in_place(local):
    local.run(f"{LOAD}mapped = load('csv')['train']\n%dist_push mapped")

    cell = local.on_ranks("print(mapped[:], len(mapped.cache_files))")

    assert cell.text == "[ranks 0-1] {'n': [1, 2, 3]} 1"
