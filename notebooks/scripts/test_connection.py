"""Can this PC reach the notebook, and how fast? Needs only the standard library.

Run `%dist_store` in the notebook, then here:

    python test_connection.py 192.168.1.20
"""

import argparse
import os
import socket
import statistics
import struct
import sys
import time

# The few requests of torch's TCPStore protocol that the measurements use.
VALIDATE = struct.pack("<BI", 0, 0x3C85F7CE)
SET, DELETE, PING = b"\x01", b"\x08", b"\x0d"
BLOCK = bytes(1 << 20)


def sized(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def round_trip(store: socket.socket) -> float:
    """Seconds until the store echoes a ping."""
    nonce, echo = os.urandom(4), b""
    start = time.perf_counter()
    store.sendall(PING + nonce)
    while len(echo) < len(nonce) and (part := store.recv(len(nonce) - len(echo))):
        echo += part
    if echo != nonce:
        raise ConnectionError("the answer was not a store's")
    return time.perf_counter() - start


def upload_speed(store: socket.socket) -> float:
    """Bytes per second, from overwriting one key for about a second."""
    key = sized(b"test_connection-" + os.urandom(4).hex().encode())
    start, sent = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 1 and sent < 64 * len(BLOCK):
        store.sendall(SET + key + sized(BLOCK))
        round_trip(store)  # A set has no answer of its own.
        sent += len(BLOCK)
    store.sendall(DELETE + key)
    store.recv(8)
    return sent / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("address", help="the address that %%dist_store printed")
    parser.add_argument("--port", type=int, default=12355)
    parser.add_argument("--timeout", type=float, default=10, help="seconds to wait for an answer")
    arguments = parser.parse_args()
    place = f"{arguments.address}:{arguments.port}"

    try:
        store = socket.create_connection((arguments.address, arguments.port), arguments.timeout)
    except ConnectionRefusedError:
        sys.exit(f"{place} refused: the machine is there. Run %dist_store in its notebook.")
    except TimeoutError:
        sys.exit(f"{place} did not answer. Check the address, and that machine's firewall.")
    except (OSError, OverflowError) as error:
        sys.exit(f"{place} cannot be reached ({error}). Check the address and the network.")

    with store:
        print(f"Reached {place} from {store.getsockname()[0]}")
        store.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            store.sendall(VALIDATE)
            delay = statistics.median(round_trip(store) for _ in range(20))
            print(f"Round trip: {delay * 1e3:.2f} ms")
            print(f"Upload: {upload_speed(store) * 8 / 1e6:.0f} Mbit/s")
        except OSError as error:
            sys.exit(f"Could not measure ({error}). Give --port the port of %dist_store.")


if __name__ == "__main__":
    main()
