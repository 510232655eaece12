"""How ranks and tensors are named in errors."""

from collections.abc import Mapping, Sequence

from nbdist.group.rules.messages import Spec
from nbdist.ranks import group_equal, name_with_hosts
from nbdist.wording import first_few

INTACT = "Your variables are intact."


def name_tensors(specs: Sequence[Spec]) -> str:
    """For example "float32[2, 3]"."""
    return first_few([f"{dtype}{list(shape)}" for dtype, shape in specs]) or "nothing"


def rank_table(rows: Mapping[int, tuple[str, str]], hosts: Mapping[int, str]) -> str:
    """Indented columns of who, what and where. Ranks with equal rows share one."""
    lines = [(name_with_hosts(ranks, hosts), *row) for ranks, row in group_equal(rows)]
    first, second = (max(len(line[column]) for line in lines) for column in (0, 1))
    return "\n".join(f"  {who:{first}}  {what:{second}}  {where}" for who, what, where in lines)
