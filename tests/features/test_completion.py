from tests.support.frontend import ask, complete


def test_tab_offers_the_names_of_the_cells_ranks(local):
    local.run("habit_in_notebook = 1")
    local.on_ranks("globals()[f'habit_on_{rank}'] = torch.ones(1)")

    assert complete(local, "%%distributed\nhabit_") == ["%%distributed\nhabit_on_0"]
    assert complete(local, "%%rank [1]\nf(habit_|)") == ["%%rank [1]\nf(habit_on_1)"]
    assert complete(local, "%distributed --ranks 1 habit_") == ["%distributed --ranks 1 habit_on_1"]
    assert complete(local, "%distributed habit_on_0.shap") == ["%distributed habit_on_0.shape"]
    assert complete(local, "%distributed habit_in") == []
    assert complete(local, "%%rank [9]\nnothing_like_it") == []

    local.run("%dist_mode --enable")
    try:
        assert complete(local, "habit_") == ["habit_on_0"]
    finally:
        local.run("%dist_mode --disable")
    assert complete(local, "habit_") == ["habit_in_notebook"]

    local.on_ranks("import time; time.sleep(600)", "--ranks 0 --background")
    try:
        assert complete(local, "%%distributed\nhabit_") == ["%%distributed\nhabit_on_1"]
    finally:
        local.run("%dist_interrupt")


def test_shift_tab_shows_the_help_of_a_ranks_function(local):
    local.on_ranks("def documented():\n    'Known only to the ranks.'")

    reply = ask(local, local.client.inspect("%%distributed\ndocumented"))

    assert "Known only to the ranks." in reply["data"]["text/plain"]
