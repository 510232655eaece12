"""What `together` says when it cannot merge something. Each line is said once in a cell."""

EXACT_REMEDY = "For one PC's result, give nbdist.together `accumulate=`, or train on one rank."

_said: set[str] = set()


def say(line: str) -> None:
    if line not in _said:
        _said.add(line)
        print(line)


def end_cell() -> None:
    _said.clear()
