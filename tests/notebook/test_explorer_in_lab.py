"""The explorer and the live plot in real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.support.lab import opened_lab, output_of
from tests.support.pictures import drawn_values
from tests.support.waiting import wait_for

_SOURCE = "async image => image.naturalWidth ? (await fetch(image.src)).text() : ''"


@pytest.mark.slow
def test_a_choice_in_the_browser_redraws_the_explorer(tmp_path):
    with opened_lab(tmp_path) as lab:
        lab.run("%load_ext nbdist\n%dist_init -n 2 --device cpu")
        plot = output_of(lab.run("%distributed import nbdist; nbdist.log(loss=rank)"))
        expect(plot.locator("img")).to_be_visible()
        explorer = output_of(lab.run("%dist_explore"))

        explorer.get_by_label("operation").select_option("all_to_all")

        def redrawn():
            picture = explorer.locator("img:visible").evaluate(_SOURCE)
            return "all_to_all" in picture and picture

        assert drawn_values(wait_for(redrawn, "the new picture"))[0] == (["1", "2"], ["1", "11"])
