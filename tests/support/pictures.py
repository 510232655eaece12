"""Reading pictures as a viewer would, and making up timelines to draw."""

from collections import defaultdict
from xml.etree import ElementTree

from nbdist.protocol.reports import Operation, Sample, Timeline

SVG = "image/svg+xml"
HOSTILE = '<script>alert("&")</script>\x00\x1b'
_SHAPES = {"svg", "title", "text", "rect", "path", "circle"}


def elements(svg, tag):
    """Fails unless it is well-formed, and made of plain shapes and text alone."""
    found = list(ElementTree.fromstring(svg).iter())
    assert {element.tag.split("}")[1] for element in found} <= _SHAPES
    return [element for element in found if element.tag.endswith(f"}}{tag}")]


def words(svg):
    return " ".join(element.text or "" for element in elements(svg, "text"))


def drawn_values(svg):
    """By rank, the values in its row: those under BEFORE, and those under AFTER."""
    texts = elements(svg, "text")
    rows = {float(it.get("y")): int(it.text[5:]) for it in texts if it.get("font-size") == "13"}
    (divide,) = (float(it.get("x")) for it in texts if it.text == "AFTER")
    values = defaultdict(lambda: ([], []))
    for text in texts:
        if "mono" in text.get("font-family", ""):
            rank = rows[min(rows, key=lambda y: abs(y - float(text.get("y"))))]
            values[rank][float(text.get("x")) > divide].append(text.text)
    return dict(values)


def pictures(cell):
    return [output[SVG] for output in cell.outputs if SVG in output]


def sample(*values):
    return Sample((len(values),), "int64", tuple(map(repr, values)))


def operation(kind="all_reduce", ranks=(0, 1), **fields):
    usual = {"key": "k", "where": "cell 1, line 1", "called": 0, "matched": 0, "done": 0.001}
    return Operation(kind=kind, ranks=tuple(ranks), **(usual | {"nbytes": 8} | fields))


def timeline_of(*operations):
    return Timeline(0, 1, 0, 0, len(operations), operations, ())


def lockstep(work, transfer=0.001, nbytes=1 << 20, listed=2000):
    """Timelines of ranks that compute for `work[step][rank]` seconds, then all_reduce."""
    ranks, now = range(len(work[0])), 0.0
    operations = {rank: [] for rank in ranks}
    for step, seconds in enumerate(work):
        matched = now + max(seconds)
        times = {"matched": matched, "done": matched + transfer, "nbytes": nbytes}
        for rank in ranks:
            called = now + seconds[rank]
            operations[rank].append(operation(ranks=ranks, key=str(step), called=called, **times))
        now = matched + transfer
    return {
        rank: Timeline(
            0,
            now,
            sum(it.matched - it.called for it in all_of),
            transfer * len(work),
            len(work),
            tuple(all_of[:listed]),
            tuple((it.called, it.matched, it.done) for it in all_of[:listed]),
        )
        for rank, all_of in operations.items()
    }


def hosts(count, name="pc"):
    return {rank: f"{name}{rank}" for rank in range(count)}
