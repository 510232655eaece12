"""A display that is replaced in place."""

import signal
from types import SimpleNamespace

import pytest

from nbdist.frontend.jupyter_screen import _Panel
from nbdist.output.merge import Bundle


def test_a_stop_during_the_first_frame_makes_no_second_display():
    updates = []

    def publish(bundle, display_id, update):
        updates.append(update)
        if len(updates) == 1:
            signal.raise_signal(signal.SIGINT)

    panel = _Panel(SimpleNamespace(publish=publish))
    with pytest.raises(KeyboardInterrupt):
        panel.show(Bundle.of_text("one"))
    panel.show(Bundle.of_text("two"))

    assert updates == [False, True]
