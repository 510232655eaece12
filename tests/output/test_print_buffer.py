import random

from nbdist.output import print_buffer
from nbdist.output.print_buffer import PrintBuffer, read_after


def test_what_follows_any_position_is_read_back_as_far_as_the_ring_holds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(print_buffer, "_RING_BYTES", 16)
    path, dice = tmp_path / "printed", random.Random(0)
    path.touch()
    assert read_after(path.read_bytes(), 0) == ""
    buffer, written = PrintBuffer(str(path)), ""

    for _ in range(300):
        text = "".join(dice.choices("abc\n", k=dice.choice([1, 2, 5, 16, 40])))
        written += text

        assert buffer.write(text) == len(written)
        heard = max(0, len(written) - dice.randrange(24))
        assert read_after(path.read_bytes(), heard) == written[heard:][-16:]
