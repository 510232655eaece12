"""The comm messages that change a widget's state. Pure."""

from typing import Any

Message = dict[str, Any]


def is_update(message: Message) -> bool:
    data = message["content"].get("data")
    return isinstance(data, dict) and data.get("method") == "update" and "state" in data


def merge_updates(older: Message, newer: Message) -> Message:
    """One update of a widget that has the effect of both."""
    old, new = older["content"]["data"], newer["content"]["data"]
    new_buffers = list(zip(new.get("buffer_paths", ()), newer["buffers"], strict=True))
    replaced = {*new["state"], *(path[0] for path, _ in new_buffers)}
    old_buffers = zip(old.get("buffer_paths", ()), older["buffers"], strict=True)
    buffers = [entry for entry in old_buffers if entry[0][0] not in replaced] + new_buffers
    state = {key: value for key, value in old["state"].items() if key not in replaced}
    data = new | {"state": state | new["state"], "buffer_paths": [path for path, _ in buffers]}
    return newer | {
        "content": newer["content"] | {"data": data},
        "buffers": [buffer for _, buffer in buffers],
    }
