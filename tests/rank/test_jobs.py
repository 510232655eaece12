"""Work that is sent as a job behaves as a cell does."""

import re


def test_debug_opens_in_a_script_that_failed(local):
    (local.folder / "fails.py").write_text("def step(secret):\n    1 / 0\nstep(1234 + 1)\n")
    local.fail("%dist_run fails.py")
    local.answers += ["p secret", "q"]

    assert "1235" in local.run("%debug").text


def test_a_jobs_collectives_are_placed_in_its_cell(local):
    local.on_ranks("uneven = torch.zeros(rank + 1)")

    text = local.fail("%dist_resync uneven")

    assert len(re.findall(r"from rank 0  cell \d+, line 1", text)) == 2


def test_a_job_has_both_of_a_cells_events(local):
    (local.folder / "empty.py").write_text("")
    local.on_ranks(
        "heard = []\n"
        "hooks = {'pre_run_cell': lambda info: heard.append(info.silent),\n"
        "         'post_run_cell': lambda result: heard.append(result.info.silent)}\n"
        "for hook in hooks.items(): get_ipython().events.register(*hook)"
    )
    local.run("%dist_run empty.py")

    cell = local.on_ranks(
        "for hook in hooks.items(): get_ipython().events.unregister(*hook)\nprint(len(heard))"
    )

    assert cell.text == "[ranks 0-1] 4"  # One for each of the cells around the job's two.


def test_a_scripts_log_handlers_end_with_it_and_an_imported_modules_stay(local):
    def logs(name):
        return (
            f"import logging; log = logging.getLogger('{name}'); log.propagate = False\n"
            "log.addHandler(logging.StreamHandler())\n"
        )

    (local.folder / "chatty").mkdir()
    (local.folder / "chatty" / "beside.py").write_text(logs("beside"))
    library = local.folder.parent / "site"
    library.mkdir()
    (library / "logging_library.py").write_text(logs("library"))
    (local.folder / "chatty" / "main.py").write_text(
        f"{logs('script')}import sys; sys.path.append({str(library)!r})\n"
        "import beside, logging_library; sys.path.pop()\n"
        "for it in (log, beside.log, logging_library.log):\n"
        "    it.setLevel('INFO'); it.info(it.name)"
    )

    for _ in range(3):
        assert local.run("%dist_run chatty/main.py").lines == [
            f"[ranks 0-1] {name}" for name in ("script", "beside", "library")
        ]
