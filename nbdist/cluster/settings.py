"""What the user asked a cluster to be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbdist.errors import NbdistError
from nbdist.machine.addresses import parse_address
from nbdist.options import BACKENDS, DEVICES, check_one_gpu_choice
from nbdist.protocol.frames import MAX_RANKS
from nbdist.protocol.text import escaped


@dataclass(frozen=True)
class Settings:
    local: int
    remote: int
    gpus: list[int] | None
    device: str
    address: str | None
    port: int | None  # None: the server chooses.
    backend: str
    env: dict[str, str] = field(repr=False)  # The values may be secrets.
    plain: bool
    switches: frozenset[str] = frozenset()  # Features' flags that are on.

    @property
    def size(self) -> int:
        return self.local + self.remote

    def resized(self, n: int | None, remote: int | None) -> "Settings":
        """None keeps a number as it is."""
        local, remote = self.local if n is None else n, self.remote if remote is None else remote
        _check_numbers(local, remote)
        return replace(self, local=local, remote=remote)

    @classmethod
    def checked(
        cls,
        n: int | None = None,
        remote: int = 0,
        gpus: Sequence[int] | None = None,
        device: str = "auto",
        address: str | None = None,
        port: int | None = None,
        backend: str = "auto",
        env: Mapping[str, str] | None = None,
        plain: bool = False,
        **switches: bool,
    ) -> "Settings":
        local = n if n is not None else len(gpus) if gpus else 0 if remote else 2
        _check_numbers(local, remote)
        for flag, value, choices in (("device", device, DEVICES), ("backend", backend, BACKENDS)):
            if value not in choices:
                raise NbdistError(
                    f"There is no {flag} {value!r}: choose from {', '.join(choices)}."
                )
        if gpus and not local:
            raise NbdistError("-g names this machine's GPUs: on a PC, use `nbdist worker --gpus`.")
        if gpus and device in ("cpu", "mps"):
            raise NbdistError(f"GPUs were named, but the device is {device}: drop one of the two.")
        if port is not None and not 1 <= port <= 65534:
            raise NbdistError(f"{port} is not a usable port: choose one from 1 to 65534.")
        if plain and backend == "zmq":
            raise NbdistError(
                "--plain is torch's own group, which has no zmq: drop one of the two."
            )
        variables = {str(name): str(value) for name, value in (env or {}).items()}
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise NbdistError(f"{name!r} cannot be set in the environment: write NAME=VALUE.")
            if escaped(value) != value:  # The link would refuse it, and quote it.
                raise NbdistError(f"The value of {name} is not UTF-8 text: set it again.")
        if gpus:
            check_one_gpu_choice(variables, "-g")
        return cls(
            local,
            remote,
            list(gpus) if gpus else None,
            device,
            parse_address(address) if address and address != "0.0.0.0" else None,
            port,
            backend,
            variables,
            plain or backend == "nccl",
            frozenset(name for name, on in switches.items() if on),
        )


def _check_numbers(local: int, remote: int) -> None:
    if min(local, remote) < 0 or not 1 <= local + remote <= MAX_RANKS:
        raise NbdistError(f"A cluster has 1 to {MAX_RANKS} ranks: change -n or --remote.")
