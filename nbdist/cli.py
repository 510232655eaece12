"""The `nbdist` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from nbdist import __version__
from nbdist.errors import NbdistError
from nbdist.options import DEVICES, Parser, gpu_list, port_number


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Redirected on Windows, it is not UTF-8.
    try:
        arguments = _parser().parse_args(argv)
    except NbdistError as error:
        print(error, file=sys.stderr)
        return 2
    try:
        return arguments.run(arguments)
    except NbdistError as error:
        print(error, file=sys.stderr)
        return 1


def _parser() -> Parser:
    parser = Parser(prog="nbdist", description="Run PyTorch on several machines from a notebook.")
    parser.add_argument("--version", action="version", version=f"nbdist {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{worker,doctor,store}")
    code_help = "the pairing code that %%dist_init shows; also read from NBDIST_CODE"

    worker = commands.add_parser("worker", help="offer this machine's ranks to a notebook")
    worker.set_defaults(run=_worker)
    worker.add_argument(
        "address",
        nargs="?",
        metavar="ADDRESS[:PORT]",
        help="as %%dist_init shows it, or a name such as mac.local (found on the LAN)",
    )
    worker.add_argument("--code", default=os.environ.get("NBDIST_CODE"), help=code_help)
    worker.add_argument("--procs", type=int, metavar="N", help="ranks here (one per GPU, or one)")
    worker.add_argument("--gpus", type=gpu_list, metavar="0,1", help="the GPUs to use (all)")
    worker.add_argument("--rank", type=int, metavar="R", help="the first rank here (by host name)")
    worker.add_argument("--device", choices=DEVICES, default="auto")
    worker.add_argument(
        "--interface", metavar="NAME|IP", help="the adapter for traffic between the ranks"
    )
    worker.add_argument("--workdir", metavar="DIR", help="the ranks' folder (the current one)")
    worker.add_argument(
        "--at-login",
        nargs="?",
        const="on",
        metavar="off",
        help="run this worker in the background, now and at each login; or no longer",
    )

    doctor = commands.add_parser("doctor", help="check this machine and its way to the notebook")
    doctor.set_defaults(run=_doctor)
    doctor.add_argument("address", nargs="?", metavar="ADDRESS[:PORT]")
    doctor.add_argument("--code", default=os.environ.get("NBDIST_CODE"), help=code_help)

    store = commands.add_parser("store", help="host an open TCPStore for plain scripts")
    store.set_defaults(run=_store)
    store.add_argument("--address", metavar="IP", help="the one address to listen on")
    store.add_argument("--port", type=port_number, default=12355)
    return parser


def _notebook_endpoint(text: str) -> tuple[str, int]:
    from nbdist.machine.addresses import is_local_name, parse_endpoint
    from nbdist.net import discovery
    from nbdist.protocol.frames import DEFAULT_PORT

    address, port = parse_endpoint(text, DEFAULT_PORT, names=True)
    if is_local_name(address) and not discovery.is_on():
        raise NbdistError(
            f"{address} is not a numeric IPv4 address, and {discovery.SWITCH} has turned names "
            "off: give the address that %dist_init shows."
        )
    if port == 65535:
        raise NbdistError("A notebook cannot use port 65535: copy the line that %dist_init shows.")
    return address, port


def _worker(arguments: argparse.Namespace) -> int:
    from nbdist.agent.offer import Offer, assign_gpus
    from nbdist.machine.addresses import interface_address
    from nbdist.mains.worker_main import serve, start_at_login
    from nbdist.net import discovery
    from nbdist.net.pairing import normalise_code
    from nbdist.supervisor import at_login

    if (word := (arguments.at_login or "on")).lower() == "off":
        print(at_login.turn_off())
        return 0
    if word.lower() != "on":  # As in `--at-login 192.168.1.20`.
        if arguments.address or word.isalpha():
            raise NbdistError(f"--at-login takes `off` or nothing, not {word!r}.")
        arguments.address = word
    endpoint = _notebook_endpoint(arguments.address) if arguments.address else None
    if not (endpoint or discovery.is_on()):
        raise NbdistError(
            f"{discovery.SWITCH} has turned the search for a notebook off: "
            "give the address that %dist_init shows."
        )
    code = normalise_code(arguments.code) if arguments.code else None
    offer = Offer(
        assign_gpus(arguments.procs, arguments.gpus, arguments.device),
        arguments.device,
        arguments.rank,
        interface_address(arguments.interface) if arguments.interface else None,
        names_gpus=bool(arguments.gpus),
    )
    if arguments.at_login:
        return start_at_login(endpoint, code, arguments.workdir, _lasting_flags(arguments))
    return serve(endpoint, code, offer, arguments.workdir)


def _lasting_flags(arguments: argparse.Namespace) -> list[str]:
    """A worker's line without its code, its folder and --at-login."""
    flags = {name: getattr(arguments, name) for name in ("procs", "rank", "device", "interface")}
    flags["gpus"] = ",".join(map(str, arguments.gpus)) if arguments.gpus else None
    words = [f"--{name}={value}" for name, value in flags.items() if value is not None]
    return [arguments.address, *words] if arguments.address else words


def _doctor(arguments: argparse.Namespace) -> int:
    from nbdist.doctor.report import run_doctor

    endpoint = _notebook_endpoint(arguments.address) if arguments.address else None
    return run_doctor(endpoint, arguments.code)


def _store(arguments: argparse.Namespace) -> int:
    from nbdist.open_servers.tcp_store import serve

    return serve(arguments.address, arguments.port)
