"""Commands for the user to paste: into PowerShell on Windows, into a POSIX shell elsewhere."""

import re
import shlex


def quote(system: str, word: str) -> str:
    """`word` as one literal argument. `system` is as `platform.system()` gives it."""
    if system != "Windows":
        return shlex.quote(word)
    if re.fullmatch(r"[\w+=:./\\-]+", word, re.ASCII):
        return word
    # PowerShell also ends a string at a typographic single quote.
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"


def command_line(system: str, *words: str) -> str:
    line = " ".join(quote(system, word) for word in words)
    # To PowerShell, a line that starts with a quoted path is a string, not a command.
    return f"& {line}" if system == "Windows" and line.startswith("'") else line
