"""The part of a browser that completes code and shows widgets, for a test's Notebook."""

import queue

VIEW = "application/vnd.jupyter.widget-view+json"


def ask(notebook, request_id):
    """The content of the kernel's reply to a request."""

    def reply():
        try:
            message = notebook.client.get_shell_msg(timeout=60)
        except queue.Empty:
            raise AssertionError("The kernel did not reply.") from None
        return message["content"] if message["parent_header"]["msg_id"] == request_id else None

    while (content := reply()) is None:
        pass
    return content


def complete(notebook, code):
    """What `code` becomes with each suggestion. A `|` marks the cursor, if it is not at the end."""
    before, _, after = code.partition("|")
    found = ask(notebook, notebook.client.complete(before + after, len(before)))
    return [before[: found["cursor_start"]] + match + after for match in found["matches"]]


class Model:
    """A widget as the browser knows it."""

    def __init__(self, notebook, comm_id):
        self._notebook, self.id = notebook, comm_id

    @property
    def messages(self):
        return [it for it in self._notebook.comm_messages if it["content"]["comm_id"] == self.id]

    @property
    def state(self):
        state = {}
        for message in self.messages:
            data = message["content"]["data"]
            state |= data.get("state", {})
            for path, buffer in zip(data.get("buffer_paths", ()), message["buffers"], strict=False):
                state[path[0]] = bytes(buffer)
        return state

    @property
    def children(self):
        ids = (child.removeprefix("IPY_MODEL_") for child in self.state["children"])
        return [Model(self._notebook, comm_id) for comm_id in ids]

    @property
    def is_closed(self):
        return self.messages[-1]["msg_type"] == "comm_close"

    def wait_until(self, predicate):
        return self._notebook.pump_until(lambda: predicate(self.state), "the widget to change", 60)

    def set(self, **state):
        buffers = {key: state.pop(key) for key in list(state) if isinstance(state[key], bytes)}
        paths = [[key] for key in buffers]
        return self.send({"method": "update", "state": state, "buffer_paths": paths}, buffers)

    def click(self):
        self.send({"method": "custom", "content": {"event": "click"}})

    def send(self, data, buffers=None):
        client = self._notebook.client
        message = client.session.msg("comm_msg", {"comm_id": self.id, "data": data})
        message["buffers"] = list((buffers or {}).values())
        client.shell_channel.send(message)
        return message["header"]["msg_id"]


def widgets_in(notebook, cell):
    return [Model(notebook, it[VIEW]["model_id"]) for it in cell.outputs if VIEW in it]
