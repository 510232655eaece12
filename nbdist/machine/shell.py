"""Commands for the user to paste: into PowerShell on Windows, into a POSIX shell elsewhere."""

import platform
import re
import shlex
import sys


def quote(system: str, word: str) -> str:
    """`word` as one literal argument. `system` is as `platform.system()` gives it."""
    if system != "Windows":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w+=:./\\-]+", word, re.ASCII) else _powershell_string(word)


def command_line(system: str, *words: str) -> str:
    line = " ".join(quote(system, word) for word in words)
    # To PowerShell, a line that starts with a quoted path is a string, not a command.
    return f"& {line}" if system == "Windows" and line.startswith("'") else line


def pip_install(*arguments: str) -> str:
    """The line that installs into this very Python, whichever is first on the PATH."""
    return command_line(platform.system(), sys.executable, "-m", "pip", "install", *arguments)


def set_variable(system: str, name: str, value: str) -> str:
    if system == "Windows":
        return f"$env:{name} = {_powershell_string(value)}"
    return f"export {name}={shlex.quote(value)}"


def _powershell_string(text: str) -> str:
    # PowerShell also ends a string at a typographic single quote.
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"
