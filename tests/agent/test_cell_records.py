from nbdist.agent.cell_records import CellRecords
from nbdist.protocol.messages import CellEnd, Died, Unshown
from nbdist.protocol.reports import Cell

FOREGROUND = Cell(1, 1, (3,))
FIRST = Cell(2, 2, (3,), background=True, after=(1,))
SECOND = Cell(3, 3, (3,), background=True, after=(2,))


def records_at_the_first():
    records = CellRecords()
    for cell in FOREGROUND, FIRST, SECOND:
        records.add(0, 3, cell)
    records.on_end(0, CellEnd(1, "finished"), number=10)
    records.on_begin(0, FIRST.id)
    return records


def test_a_new_notebook_hears_of_the_queue_and_of_ends_that_the_last_one_missed():
    records = records_at_the_first()

    assert records.unreported(heard=9, begun=True) == {0: (FOREGROUND, FIRST)}
    assert records.unreported(heard=10, begun=True) == {0: (FIRST,)}
    assert records.unreported(heard=10, begun=False) == {0: (SECOND,)}


def test_a_death_ends_the_queue_and_is_told_to_each_notebook_until_it_is_shown():
    records, death = records_at_the_first(), Died("died", "")

    records.on_death(0, death)

    assert not records.any_unfinished and not records.unreported(heard=0, begun=True)
    first, second = records.on_new_notebook(resent=0)
    assert first == Unshown(FIRST, 3, death) and second.end.dropped == "rank 3 has ended"
    records.forget(FIRST.id)
    assert records.on_new_notebook(resent=0) == [second]
