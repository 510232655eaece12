"""`%dist_explore`, worked through the messages that a browser would send."""

import pytest

from nbdist.errors import NbdistError
from nbdist.notebook.explorer import OPERATIONS, parse_values
from tests.support.frontend import Model
from tests.support.pictures import drawn_values, pictures

AFTER = {  # With root 1 and MAX, for the lines "1 20" and "3 4".
    "reduce": ([], ["3", "20"]),
    "broadcast": (["3", "4"], ["3", "4"]),
    "all_gather": (["1", "20", "3", "4"], ["1", "20", "3", "4"]),
    "gather": ([], ["1", "20", "3", "4"]),
    "scatter": (["3"], ["4"]),
    "reduce_scatter": (["3"], ["20"]),
    "all_to_all": (["1", "3"], ["20", "4"]),
    "all_reduce": (["3", "20"], ["3", "20"]),
}


class Browser:
    def __init__(self, notebook):
        self._notebook = notebook
        notebook.comm_messages.clear()
        self.cell = notebook.run("%dist_explore")
        self._ids = {}
        for message in notebook.comm_messages:
            if message["msg_type"] == "comm_open":
                state = message["content"]["data"]["state"]
                name = state.get("description") or state["_model_name"]
                self._ids[name] = message["content"]["comm_id"]

    def set(self, control, **state):
        """Returns once the kernel has dealt with it."""
        client = self._notebook.client
        data = {"method": "update", "state": state, "buffer_paths": []}
        content = {"comm_id": self._ids[control], "data": data}
        client.shell_channel.send(client.session.msg("comm_msg", content))
        self._notebook.run("pass")

    def _latest(self, widget):
        return next(
            message
            for message in reversed(self._notebook.comm_messages)
            if message["content"]["comm_id"] == self._ids[widget]
        )

    def picture(self):
        return bytes(self._latest("ImageModel")["buffers"][0]).decode()

    def picture_state(self):
        image = Model(self._notebook, self._ids["ImageModel"]).state
        return image, Model(self._notebook, image["layout"].removeprefix("IPY_MODEL_")).state

    def problem(self):
        return self._latest("LabelModel")["content"]["data"]["state"]["value"]


def test_every_choice_runs_on_the_ranks_and_leaves_their_variables_alone(local):
    local.on_ranks("x = 'mine'")
    browser = Browser(local)
    assert drawn_values(*pictures(browser.cell))[0] == (["1", "2"], ["12", "14"])
    browser.set("values", value="1 20\n3, 4")
    browser.set("reduction", index=4)
    browser.set("root", index=1)

    after = {}
    for name in AFTER:
        browser.set("operation", index=list(OPERATIONS).index(name))
        values = drawn_values(browser.picture())
        after[name] = values[0][1], values[1][1]

    assert after == AFTER and after.keys() == OPERATIONS.keys()
    assert local.on_ranks("x").text == "[ranks 0-1] 'mine'"


def test_wrong_values_are_explained_until_they_are_mended(local):
    browser = Browser(local)

    browser.set("values", value="1\nexit()")
    complaint = browser.problem()
    browser.set("values", value="1\n2")

    assert complaint == "'exit()', on rank 1's line, is not a finite number."
    assert browser.problem() == "" and drawn_values(browser.picture())[1] == (["2"], ["3"])


def test_busy_ranks_leave_the_picture_and_the_complaint_goes_with_them(local):
    browser = Browser(local)
    first = browser.picture_state()
    local.on_ranks("import time; time.sleep(600)", "--background")

    browser.set("operation", index=1)
    complaint = browser.problem()
    local.run("%dist_interrupt")

    assert "%dist_wait" in complaint and browser.picture_state() == first
    local.pump_until(lambda: "free again" in browser.problem(), "the complaint to go")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1 2", "each of the 2 ranks, not 1"),
        ("1 2\n3", "the same count"),
        (",\n,", "at least one"),
        ("1 2\n3 inf", "not a finite number"),
        ("1 2 3\n4 5 6", "give a multiple of 2"),
    ],
)
def test_values_must_fit_the_operation(text, complaint):
    with pytest.raises(NbdistError, match=complaint):
        parse_values(text, 2, "scatter")
