"""Parsing a magic's line."""

import argparse
import re
import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

from nbdist.errors import NbdistError
from nbdist.options import Parser

# `0, 2-3` and `[0, 1]` hold spaces, so they are quoted before the line is split.
_RANK_LIST = r"\[[^\]]*\]|[0-9]+(?:\s*[,-]\s*[0-9]+)+"
_QUOTED = r""""[^"]*"|'[^']*'"""
_SPACED_RANKS = re.compile(
    rf"{_QUOTED}|(?<!\S)(--ranks|--gpus|--gpu-ids|-g)(?:\s+|=)({_RANK_LIST})(?!\S)"
)
_ENCLOSED = rf"\{{[^}}]*\}}|{_QUOTED}"
_LEADING_FLAG = re.compile(rf"\s*(--[a-z]+(?:-[a-z]+)*)(?:\s+|=|$)({_RANK_LIST}|{_ENCLOSED}|\S*)")


Flag = Callable[[Parser], object]


def flag(*names: str, **options: Any) -> Flag:
    """Takes what `add_argument` takes."""
    return lambda parser: parser.add_argument(*names, **options)


switch = partial(flag, action="store_true")


def magic_parser(name: str, *flags: Flag) -> Parser:
    """`name` as it is typed, such as "%dist_init"."""
    parser = Parser(prog=name, add_help=False, allow_abbrev=False)
    for add in flags:
        add(parser)
    return parser


def split_line(line: str) -> list[str]:
    """For a line of nbdist's own flags, where a list of ranks is one word."""
    return split_words(_SPACED_RANKS.sub(lambda it: f'{it[1]} "{it[2]}"' if it[1] else it[0], line))


def split_words(line: str) -> list[str]:
    """Like a shell, except that a backslash stays, for Windows paths."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.escape = lexer.commenters = ""
    words = []
    try:
        while not re.match(r"\s*#", lexer.instream.getvalue()[lexer.instream.tell() :]):  # type: ignore[attr-defined]
            if (word := lexer.get_token()) is None:
                break
            words.append(word)
    except ValueError:
        raise NbdistError("A quote on that line is never closed: add the other one.") from None
    return words


def parse_line(name: str, line: str, *flags: Flag) -> argparse.Namespace:
    return magic_parser(name, *flags).parse_args(split_line(line))


def split_statement(line: str, switches: tuple[str, ...]) -> tuple[str, str]:
    """The leading flags, and the Python after them untouched. `switches` take no value."""
    end = 0
    while match := _LEADING_FLAG.match(line, end):
        end = match.end(1) if match[1] in switches else match.end()
    return line[:end], line[end:].strip()
