import os
import random
import tempfile

from nbdist.output import print_buffer
from nbdist.output.print_buffer import PrintBuffer, read_after


def agents_file(folder):
    """Only the system removes it, as when the agent is killed."""
    return tempfile.NamedTemporaryFile(buffering=0, dir=folder, delete=os.name == "nt")


def test_what_follows_any_position_is_read_back_as_far_as_the_ring_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(print_buffer, "_RING_BYTES", 16)
    file, dice = agents_file(tmp_path), random.Random(0)
    assert read_after(file.read(), 0) == ""
    buffer, written = PrintBuffer(file.name), ""

    for _ in range(300):
        text = "".join(dice.choices("abc\n", k=dice.choice([1, 2, 5, 16, 40])))
        written += text

        assert buffer.write(text) == len(written)
        heard = max(0, len(written) - dice.randrange(24))
        file.seek(0)
        assert read_after(file.read(), heard) == written[heard:][-16:]


def test_no_file_stays_when_neither_process_gets_to_remove_it(tmp_path):
    with agents_file(tmp_path) as file:
        PrintBuffer(file.name).write("last words")

        assert read_after(file.read(), 0) == "last words"
    assert not any(tmp_path.iterdir())
