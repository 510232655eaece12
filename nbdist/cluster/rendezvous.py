"""The rendezvous store, which the notebook hosts and the ranks reach through the link."""

from nbdist.net.dispatcher import Caller
from nbdist.net.loop import Loop
from nbdist.protocol.messages import StoreCall


class RendezvousStore:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._values: dict[str, bytes] = {}
        self._waiting: dict[str, dict[Caller, StoreCall]] = {}  # By the first key that is missing.

    def handle(self, call: StoreCall, caller: Caller) -> None:
        values, keys = self._values, call.keys
        match call.operation, keys, call.values:
            case "get" | "wait", _, _:
                if not self._answer_or_wait(caller, call) and call.timeout > 0:
                    self._loop.after(call.timeout, lambda: self._give_up(caller, keys))
                return
            case "set", [key], [value]:
                result = self._set(key, value)
            case "add", [key], [amount]:
                result = self._set(key, b"%d" % (int(values.get(key, b"0")) + int(amount)))
            case "compare_set", [key], [expected, desired]:
                matches = values.get(key, b"") == expected
                result = self._set(key, desired) if matches else values.get(key, expected)
            case "check", _, _:
                result = b"%d" % all(key in values for key in keys)
            case "delete", [key], _:
                result = b"%d" % (values.pop(key, None) is not None)
            case "count", _, _:
                result = b"%d" % len(values)
            case _:
                raise ValueError(f"the store has no operation {call.operation!r}")
        caller.reply([b"" if call.operation == "set" else result])

    def _set(self, key: str, value: bytes) -> bytes:
        self._values[key] = value
        for caller, call in self._waiting.pop(key, {}).items():
            self._answer_or_wait(caller, call)
        return value

    def _answer_or_wait(self, caller: Caller, call: StoreCall) -> bool:
        for key in call.keys:
            if key not in self._values:
                self._waiting.setdefault(key, {})[caller] = call
                return False
        caller.reply([self._values[key] for key in call.keys] if call.operation == "get" else [])
        return True

    def _give_up(self, caller: Caller, keys: list[str]) -> None:
        for key in keys:
            if self._waiting.get(key, {}).pop(caller, None):
                caller.reply(None)
