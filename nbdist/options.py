"""Parsing what users type, for the command line and the magics alike."""

import argparse
import math
import re
from collections.abc import Iterable
from typing import NoReturn

from nbdist.errors import NbdistError

DEVICES = ("auto", "cpu", "cuda", "mps")
BACKENDS = ("auto", "gloo", "zmq", "nccl")


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one sentence instead of exiting."""

    def error(self, message: str) -> NoReturn:
        ask = f"{self.prog}?" if self.prog.startswith("%") else f"{self.prog} --help"
        raise NbdistError(f"{self.prog}: {message}; `{ask}` shows what it takes.")


def gpu_list(text: str) -> list[int]:
    if not re.fullmatch(r"\[? *[0-9]{1,3}( *, *[0-9]{1,3})*,? *\]?", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of GPU numbers such as 0,1")
    return [int(number) for number in re.findall(r"[0-9]+", text)]


def check_one_gpu_choice(variables: Iterable[str], flag: str) -> None:
    """For when `flag` has named cards. Windows ignores the case of a variable's name."""
    if "CUDA_VISIBLE_DEVICES" in map(str.upper, variables):
        raise NbdistError(
            f"--env CUDA_VISIBLE_DEVICES and {flag} both choose the GPUs: drop one of the two."
        )


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above zero")
    return value


def port_number(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= 65534:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65534")
    return int(text)
