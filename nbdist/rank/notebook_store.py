"""The notebook's rendezvous store, as torch sees it from a rank."""

from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from nbdist.net.dispatcher import result_of
from nbdist.protocol.messages import StoreCall
from nbdist.rank.agent_link import AgentLink

Value = str | bytes

_DEFAULT_TIMEOUT = timedelta(minutes=5)  # As in torch's own stores.


class NotebookStore(dist.Store):
    def __init__(self, link: AgentLink) -> None:
        super().__init__()
        self._link = link

    def set(self, key: str, value: Value) -> None:
        self._call("set", [key], [value])

    def get(self, key: str) -> bytes:
        return self._call("get", [key])[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._call("wait", keys, timeout=timeout)

    def add(self, key: str, value: int) -> int:
        return int(self._call("add", [key], [str(value)])[0])

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        return self._call("compare_set", [key], [expected_value, desired_value])[0]

    def check(self, keys: list[str]) -> bool:
        return bool(int(self._call("check", keys)[0]))

    def delete_key(self, key: str) -> bool:
        return bool(int(self._call("delete", [key])[0]))

    def num_keys(self) -> int:
        return int(self._call("count", [])[0])

    # The names by which torch's C++, such as a PrefixStore, looks these two up.
    deleteKey, getNumKeys = delete_key, num_keys

    def _call(
        self,
        operation: str,
        keys: list[str],
        values: Sequence[Value] = (),
        timeout: timedelta | None = None,
    ) -> list[bytes]:
        encoded = [value.encode() if isinstance(value, str) else bytes(value) for value in values]
        seconds = (timeout or _DEFAULT_TIMEOUT).total_seconds()
        answer = self._link.call(StoreCall(operation, list(keys), encoded, seconds))
        found = result_of(answer)
        if found is None:
            raise dist.DistStoreError(f"No rank set {keys} in the store within {seconds:g} s.")
        return found
