"""A PC under Wine, which keeps Windows' rules for open files, beside a rank on the laptop."""

import pytest

from tests.support.shares import Shared, contents

pytestmark = pytest.mark.slow


@pytest.fixture
def shared(windows_pc):
    yield Shared(windows_pc)
    windows_pc.run("%dist_share --stop")


def test_a_file_that_the_share_is_reading_can_be_renamed_deleted_and_replaced(shared):
    shared.run("for name in 'abcd': (here / name).write_text(name)", "--ranks 1")

    shared.run(
        "import gc, threading, time\n"
        "from nbdist.features.share.folder_copy import Copy\n"
        "(copy,) = (it for it in gc.get_objects() if type(it) is Copy"
        " and it.site.name == here.name)\n"
        "import nt\n"  # As code that is not Python would.
        "with copy.open_files.read(here / 'a'), copy.open_files.read(here / 'b'):\n"
        "    nt.rename(here / 'a', here / 'renamed'); nt.unlink(here / 'b')\n"
        "reading = threading.Event()\n"
        "def read():\n"
        "    with copy.turn(lambda: None), copy.open_files.read(here / 'c'):\n"
        "        reading.set(); time.sleep(1)\n"
        "threading.Thread(target=read).start(); reading.wait()\n"
        "os.replace(here / 'd', here / 'c')",
        "--ranks 1",
    )

    assert shared.everywhere() == {"renamed": b"a", "c": b"d"}


def test_an_open_file_waits_and_fails_no_barrier(shared):
    shared.run("for name in 'ab': (here / name).write_text('old')", "--ranks 0")

    cell = shared.run(
        "if rank == 1: held = [open(here / name) for name in 'ab']\n"
        "else: (here / 'a').write_text('new'); (here / 'b').unlink()\n"
        "dist.barrier()"
    )
    assert len(cell.lines) == 2 and all("A program has" in it for it in cell.lines)
    assert contents(shared.pcs[0]) == {"a": b"old", "b": b"old"}
    shared.run("for file in held: file.close()", "--ranks 1")

    assert shared.everywhere() == {"a": b"new"}


# Wine lacks the limit, so this notes whether each long path had the form that Windows needs.
NOTE_LONG_PATHS = r"""
import sys
def note(event, arguments, found=(is_extended := set())):
    if event.startswith(("open", "os.", "_winapi.CreateFile")):
        paths = [str(it) for it in arguments if type(it) is str or hasattr(it, "__fspath__")]
        found.update(it.startswith("\\\\?\\") for it in paths if it.count("d" * 100) == 3)
sys.addaudithook(note)
"""


def test_a_path_of_over_260_characters_goes_both_ways(shared):
    deep = "/".join(["d" * 100] * 3)
    shared.run(NOTE_LONG_PATHS, "--ranks 1")

    cell = shared.run(
        "far = Path('\\\\\\\\?\\\\' + str(here.resolve())) if rank == 1 else here\n"
        f"(far := far / '{deep}').mkdir(parents=True); (far / str(rank)).write_text('x')\n"
        "dist.barrier(); print(sorted(os.listdir(far)))"
    )

    assert cell.lines == ["[ranks 0-1] ['0', '1']"]
    assert shared.everywhere().keys() == {f"{deep}/0", f"{deep}/1"}
    assert shared.run("print(is_extended)", "--ranks 1").text == "[rank 1] {True}"


def test_memory_maps_databases_and_removed_folders(shared):
    shared.run(
        "import mmap, sqlite3\n(here / 'old').mkdir(); (here / 'old/rng').write_text('x')\n"
        "with open(here / 'a', 'w+b') as file: data = mmap.mmap(file.fileno(), 2)\n"
        "data[0] = 1\n"
        "db = sqlite3.connect(here / 'db', isolation_level=None)\n"
        "db.executescript('PRAGMA journal_mode = WAL; CREATE TABLE rows (n)'); None",
        "--ranks 1",
    )

    cell = shared.run(
        "import sqlite3, time\nif rank == 1:\n"
        "    data[1] = 2; db.execute('INSERT INTO rows VALUES (7)')\n"
        "    (here / 'old/late').write_text('x')\n"
        "dist.all_reduce(torch.ones(1)); time.sleep(0.5)\n"
        "if rank == 0: shutil.rmtree(here / 'old'); db = None\n"
        "dist.barrier(); db = db or sqlite3.connect(here / 'db')\n"
        "rows = db.execute('SELECT * FROM rows').fetchall(); db.close()\n"
        "print(list((here / 'a').read_bytes()), rows, sorted(os.listdir(here)))"
    )

    assert cell.lines == ["[ranks 0-1] [1, 2] [(7,)] ['a', 'db']"]
