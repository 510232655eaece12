"""What a map keeps, frees and leaves alone when things go wrong."""

import os
from contextlib import closing

import torch
from msgspec import msgpack

from nbdist.features.map import folders, sweep
from nbdist.features.map.dealing import Dealer
from nbdist.features.map.peers import dealing_with_peers
from nbdist.group.rules.messages import ChannelPage
from nbdist.group.world import World
from nbdist.protocol.reports import Cell
from tests.features.map.test_map import WAIT, value
from tests.support.waiting import wait_for

API = "import nbdist.notebook.extension as e\napi = e._loaded[get_ipython()][0].api"


def on_pcs(notebook, pattern):
    homes = (it.folder.with_name(f"{it.folder.name}-home") for it in notebook.workers)
    return {path for home in homes for path in home.glob(f"maps/*/{pattern}")}


def test_results_that_the_notebook_cannot_unpack_yet_are_kept(remote, tmp_path):
    (tmp_path / "ranks_only.py").write_text("class Score(int): pass")
    add_path = f"import sys; sys.path.append({str(tmp_path)!r})"
    remote.on_ranks(f"{add_path}\nfrom ranks_only import Score")

    text = remote.fail("%dist_map Score range(3) --as unread --keep-going", "NbdistError")
    remote.run("%dist_map abs [-1] --as unread")
    remote.run(f"{add_path}\nimport importlib; importlib.invalidate_caches()")
    remote.run("%dist_map id range(3) --as unread_earlier --rest")

    assert value(remote, "unread, unread_earlier") == "[1] [0, 1, 2]"
    assert "kept on disk" in text and "--as unread --rest" in text


def test_late_results_replace_no_variable_and_hold_up_no_cell(local):
    local.on_ranks("def inverse(x): return 1 / x")
    local.fail("%dist_map inverse [1, 0] --ranks 0 --as late")
    # As a restarted notebook finds it.
    local.run(f"{API}\n(sweep,) = api._maps.shelf.named('late')\nsweep.ticket.reported = -1")
    local.run("late = {'my': 'own'}")
    local.on_ranks("print('followed')", "--background")

    text = local.run("%dist_wait").text

    assert value(local, "late, late_earlier") == "{'my': 'own'} [1.0, None]"
    assert "[ranks 0-1] followed" in text and "--as late_earlier --rest" in text


def test_two_threads_map_on_different_ranks(local, tmp_path):
    began, go = str(tmp_path / "began"), str(tmp_path / "go")
    local.on_ranks(f"{WAIT}\ndef held(x): open({began!r}, 'w'); wait_for_file({go!r}); return x")
    local.run(
        f"{API}\n{WAIT}\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "slow = ThreadPoolExecutor().submit(api.map, 'held', [1, 2], 0)\n"
        f"wait_for_file({began!r})\n"
        "quick = api.map(abs, [-3], 1)\n"
        f"open({go!r}, 'w').close()\n"
        "both = slow.result(), quick"
    )
    assert value(local, "both") == "([1, 2], [3])"


def test_an_ended_map_leaves_no_items_on_the_pcs_and_no_folder_without_a_ticket(remote):
    before, maps = on_pcs(remote, "*.tasks"), remote.folder / ".nbdist/maps"
    remote.on_ranks("def inverse(x): return 1 / x")
    remote.fail("%dist_map inverse [1, 0] --as halved --keep-going")
    wait_for(lambda: on_pcs(remote, "*.tasks") <= before, "the PCs to remove the items")
    remote.run("%dist_map str [1, 0] --as halved --rest")
    assert value(remote, "halved") == "[1.0, '0']"

    # As Windows leaves it on a laptop, if a file was open when the map ended.
    (orphan := maps / f"{(maps / 'laptop').read_text()}-0").mkdir()
    remote.run("%dist_map abs [1]")
    assert not orphan.exists()


def test_a_full_disk_is_named_even_if_the_other_pc_finishes_the_map(remote, tmp_path):
    tried = str(tmp_path / "tried")
    remote.on_ranks(
        f"{WAIT}\nimport resource\nusual = resource.getrlimit(resource.RLIMIT_FSIZE)\n"
        "def filling(x):\n"
        f"    if rank == 0: wait_for_file({tried!r})\n"
        "    else:\n"
        f"        open({tried!r}, 'w'); resource.setrlimit(resource.RLIMIT_FSIZE, (1, usual[1]))\n"
        "    return x"
    )
    try:
        text = remote.run("%dist_map filling range(6) --as filled --keep-going").text
    finally:
        remote.on_ranks("resource.setrlimit(resource.RLIMIT_FSIZE, usual)")

    assert value(remote, "filled") == "[0, 1, 2, 3, 4, 5]"
    assert (
        "from rank 1" in text and "Cannot write the map's results" in text and "free space" in text
    )


def test_a_rank_that_starts_after_a_death_is_not_given_the_deadly_item():
    store, cpu = torch.distributed.HashStore(), torch.device("cpu")
    with closing(World(0, 2, "pc", "127.0.0.1", store, cpu)) as world:
        claim = Dealer(1, [0, 1], 2).claim(0)
        with world.mesh:
            world.mesh.on_message(1, ChannelPage(7, 0, msgpack.encode(claim)))
        world.peer_died(1, "")
        world.begin_cell(Cell(7, 1, (0, 1)))
        with dealing_with_peers(world.channels, dealer := Dealer(0, [0, 1], 2), None) as peers:
            assert (claim.hand, peers.next_hand()) == ([1], [0])
            dealer.settle(0)
            assert peers.next_hand() == []
        world.end_cell("finished")


def test_a_ticket_and_the_laptops_name_are_synced_to_the_disk(tmp_path, monkeypatch):
    for module in (folders, sweep):
        monkeypatch.setattr(module, "maps_folder", lambda: tmp_path)
    sizes = {}
    monkeypatch.setattr(os, "fsync", lambda it: sizes.update({(s := os.fstat(it)).st_ino: s}))

    sweep.Sweep(sweep.SweepTicket(f"{sweep.this_laptop()}-1", "book", "x", 1, "", 0)).save()

    name, ticket = (it.stat() for it in tmp_path.iterdir())
    assert all(sizes[it.st_ino].st_size == it.st_size > 0 for it in (name, ticket))
