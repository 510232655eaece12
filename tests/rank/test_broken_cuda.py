"""A device-side assert, on simulated CUDA."""

import re

import pytest

from tests.support import simulated_cuda
from tests.support.notebook import Notebook

# In a map, rank 1 must fail one item and leave the others to rank 0.
MAPPED = """
import os, time
def uses_card(x):
    open(f"began-{{rank}}", "w").close()
    while not os.path.exists("began-1"):
        time.sleep(0.01)
    return {}
"""


@pytest.mark.slow
def test_a_rank_with_a_broken_context_says_so_until_it_is_restarted(tmp_path):
    with Notebook(tmp_path, env=simulated_cuda.environment(1)) as notebook:
        notebook.run("%dist_init -n 2 --device cuda")
        use_card = "torch.ones(1, device=device).item()"
        assert "%dist_restart" not in notebook.fail(f"%distributed {use_card} / 0")

        text = notebook.fail(
            f"%%distributed\nif rank: torch.cuda.simulated.break_context()\n{use_card}"
        )

        assert "device-side assert" in text
        assert re.search(r"rank 1 .*CUDA context is broken.*%dist_restart --ranks 1", text)
        status = notebook.run("%dist_status").text
        assert re.search(r"idle\n.*broken: its CUDA context .*%dist_restart --ranks 1", status)
        notebook.on_ranks(MAPPED.format(use_card))
        assert "Kept: 19 results" in notebook.fail("%dist_map uses_card range(20) --keep-going")
        notebook.run("%dist_restart --ranks 1")
        assert "broken" not in notebook.run("%dist_status").text
        assert notebook.on_ranks(use_card).text == "[ranks 0-1] 1.0"
