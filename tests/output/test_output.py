import json
import re
from pathlib import Path

import pytest

from tests.support.workers import SUM

GATHER = """
mine = torch.tensor([rank * 100, rank * 100 + 10, rank * 100 + 20], device=device)
everyone = [torch.zeros_like(mine) for _ in range(world_size)]
dist.all_gather(everyone, mine)
everyone
"""


def until_released(name):
    return f"while not os.path.exists({name!r}): time.sleep(0.01)"


def test_the_first_cell_of_the_manual(local):
    assert local.on_ranks(GATHER, "--ranks all").lines == [
        "[ranks 0-1] [tensor([ 0, 10, 20]), tensor([100, 110, 120])]"
    ]


def test_each_rank_starts_with_its_names_and_torchruns_variables(local):
    cell = local.on_ranks(
        "import os\n"
        "print(rank, local_rank, world_size, device, dist.get_backend(), gpu_id)\n"
        "print(*map(os.environ.get, ['RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'LOCAL_WORLD_SIZE']))\n"
        "print(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']) > 0)",
        "--ranks 1",
    )

    assert cell.lines == [
        "[rank 1] 1 1 2 cpu gloo None",
        "[rank 1] 1 1 2 2",
        "[rank 1] 127.0.0.1 True",
    ]


def test_the_notebooks_variables_are_never_touched(local):
    local.run("mine = 'notebook'; before = set(globals())")

    local.on_ranks(GATHER)

    fresh = "[name for name in set(globals()) - before if name[0] != '_' and name != 'before']"
    assert local.run(f"print(mine, {fresh})").text == "notebook []"


def test_a_line_shows_while_the_cell_runs_without_a_flush(local):
    cell = local.begin(f"%%distributed\nimport os, time\nprint('early')\n{until_released('go')}")

    cell.wait_for_text(r"\[ranks 0-1\] early")
    assert not cell.done
    (local.folder / "go").touch()
    assert cell.wait().lines == ["[ranks 0-1] early"]


def test_output_stays_in_the_cell_that_caused_it(local):
    first = local.on_ranks(
        f"import os, threading, time\ndef later():\n"
        f"    {until_released('late')}\n    print('late')\n"
        "thread = threading.Thread(target=later); thread.start()"
    )
    second = local.on_ranks("print('two'); open('late', 'w').close(); thread.join()")
    third = local.on_ranks("print('three')")

    first.wait_for_text(r"\[ranks 0-1\] late")
    assert (second.text, third.text) == ("[ranks 0-1] two", "[ranks 0-1] three")


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto"])
def test_each_rank_has_one_progress_bar_saved_at_its_end(local, module):
    cell = local.on_ranks(
        f"from {module} import tqdm\nfor _ in tqdm(range(1000), mininterval=0): pass"
    )

    assert [line[:13] for line in cell.lines] == ["[rank 0] 100%", "[rank 1] 100%"]


def test_a_flood_is_cut_and_the_log_has_all_of_it(local):
    cell = local.on_ranks("for n in range(200_000): print(n)\nprint('marker')")

    log = re.search(r"\[rank 1\] … [0-9,]+ lines cut here; the full log is (.+)", cell.text)[1]
    assert "".join(f"{n}\n" for n in range(200_000)) in Path(log).read_text()
    assert cell.lines[-1] == "[ranks 0-1] marker"
    assert len(cell.lines) < 2100


def test_stop_works_during_a_flood(local):
    cell = local.begin("%%distributed\nwhile True: print('x' * 80)")
    cell.wait_for_text("more lines")

    assert "stopped at" in cell.stop().settle()
    assert local.on_ranks(SUM).text == "[ranks 0-1] 3"


def test_native_and_child_output_is_shown_whatever_its_bytes(local):
    cell = local.on_ranks(
        "import os, subprocess, sys\n"
        "subprocess.run([sys.executable, '-c', 'print(\"d\\xe9j\\xe0\")'])\n"
        "os.write(2, b'caf\\xc3\\xa9 \\xff\\n'); print('half \\ud800', file=sys.stderr)",
        "--ranks 0",
    )

    assert sorted(cell.lines) == [r"[rank 0] café \xff", "[rank 0] déjà", r"[rank 0] half \ud800"]


def test_printed_markup_is_only_ever_text(local):
    cell = local.on_ranks("print('<script>alert(1)</script>')")

    assert cell.outputs == [{"text/plain": "[ranks 0-1] <script>alert(1)</script>"}]


def test_figures_and_html_are_shown_under_their_ranks(local):
    cell = local.on_ranks(
        "import matplotlib.pyplot as plt\nfrom IPython.display import HTML\n"
        "display(HTML('<i>same</i>')); plt.plot([0, rank]);"
    )

    kinds = [max(output, key=lambda kind: kind != "text/plain") for output in cell.outputs]
    assert kinds[1::2] == ["text/html", "image/png", "image/png"]
    assert [each["text/plain"] for each in cell.outputs[::2]] == [
        "[ranks 0-1]",
        "[rank 0]",
        "[rank 1]",
    ]


def test_displays_can_be_updated_and_cleared(local):
    updated = local.on_ranks("handle = display('old', display_id=True)", "--ranks 0")
    cleared = local.on_ranks(
        "from IPython.display import clear_output\n"
        "print('a'); clear_output(wait=True); print('b'); handle.update('new')",
        "--ranks 0",
    )

    updated.wait_for_text(r"\[rank 0\] 'new'")
    assert cleared.text == "[rank 0] b"


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("!echo hi", "[ranks 0-1] hi"),
        ("%time 1", "Wall time"),
        ("len?", "Return the number of items"),
        ("import asyncio\nawait asyncio.sleep(0, 'slept')", "[ranks 0-1] 'slept'"),
        ("%matplotlib inline\n1", "[ranks 0-1] 1"),
    ],
)
def test_ipython_syntax_works_on_the_ranks(local, code, shown):
    assert shown in local.on_ranks(code).text


def test_the_one_line_form_leaves_braces_to_the_ranks(local):
    local.run("rank = 'wrong'")

    assert local.run("%distributed --ranks [1] print(f'{rank}')").text == "[rank 1] 1"
    local.run("del rank")


def test_a_failure_shows_that_ranks_traceback_with_its_source(local):
    text = local.fail("%%distributed\nlimit = 1\nif rank == limit: raise ValueError('<b>boom')")

    assert re.match(r"RemoteError: rank 1 \(.+\) raised ValueError: <b>boom", text)
    assert "----> 2 if rank == limit" in text
    assert "rank 0" not in text


def test_a_name_that_one_rank_lacks_points_to_resync_which_then_copies_it(local):
    local.on_ranks("import fractions as older", "--ranks 0")

    assert "`%dist_resync older`" in local.fail("%distributed older.Fraction(1, 2)")
    local.run("%dist_resync older")

    assert local.on_ranks("print(older.Fraction(1, 2)); del older").text == "[ranks 0-1] 1/2"
    assert "%dist_resync" not in local.fail("%distributed older")


def test_small_cells_leave_small_outputs(local):
    cells = [local.run(f"%distributed print({n})") for n in range(200)]

    assert len(json.dumps([cell.outputs for cell in cells])) < 200 * 50


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("%%distributed --ranks 2\n1", "no rank 2"),
        ("%%distributed --rnaks 0\n1", "%%distributed?"),
        ("%%distributed --timeout soon\n1", "number of seconds"),
        ("%distributed", "Give a statement"),
        ("%dist_init -n 3", "%dist_shutdown"),
        ("%dist_init --env NAME", "NAME=VALUE"),
        ("%dist_restart --ranks 'x", "never closed"),
        ("%dist_resync", "NAME"),
        ("%dist_run missing.py", "Cannot read missing.py"),
    ],
)
def test_bad_input_gets_one_sentence(local, code, advice):
    text = local.fail(code, "NbdistError")

    assert advice in text
    assert "\n" not in text


def test_every_magic_has_help_with_an_example(local):
    cell = local.run(
        "kinds = get_ipython().magics_manager.magics.values()\n"
        "ours = {n: f for kind in kinds for n, f in kind.items() if 'nbdist' in f.__module__}\n"
        "print(len(ours), [name for name, f in ours.items() if 'Example' not in f.__doc__])"
    )

    count, lacking = cell.text.split(" ", 1)
    assert int(count) >= 20
    assert lacking == "[]"


def test_a_script_runs_as_main_with_its_arguments_and_leaves_the_variables_alone(local):
    (local.folder / "job.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "kept = torch.ones(1); dist.all_reduce(kept)\n"
        "print(__name__, sys.argv, kept.item())\n"
        "dist.destroy_process_group()\n"
        "sys.exit(int(sys.argv[1]))\n"
    )
    local.on_ranks("kept = 'mine'")

    assert local.run("%dist_run job.py 0 --x 'a b'").lines == [
        "[ranks 0-1] __main__ ['job.py', '0', '--x', 'a b'] 2.0"
    ]
    assert "sys.exit(3)" in local.fail("%dist_run job.py 3")
    assert local.on_ranks(f"print(kept); {SUM}").lines == ["[ranks 0-1] mine", "[ranks 0-1] 3"]


def test_a_scripts_failure_shows_its_own_lines(local):
    (local.folder / "bad.py").write_text("import os\nratio = 1 / int(os.environ['RANK'])\n")

    text = local.fail("%dist_run bad.py")

    assert "ratio = 1 / int" in text
    assert "run_script" not in text


def test_a_script_that_mutes_or_wraps_its_output_does_not_mute_later_cells(local):
    (local.folder / "mute.py").write_text(
        "import builtins, io, sys\n"
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')\n"
        "print('wrapped')\n"
        "builtins.print = lambda *_: None\n"
    )

    assert local.run("%dist_run mute.py").text == "[ranks 0-1] wrapped"
    assert local.on_ranks("print('heard')").text == "[ranks 0-1] heard"


def test_a_traceback_that_does_not_end_the_cell_is_shown(local):
    cell = local.on_ranks("class Broken:\n    def __repr__(self): return 1 / 0\nBroken()")

    assert "ZeroDivisionError" in cell.text


def test_options_that_live_in_a_context_last_from_cell_to_cell(local):
    local.on_ranks("import decimal; decimal.getcontext().prec = 3")

    assert local.on_ranks("print(decimal.Decimal(1) / 3)").text == "[ranks 0-1] 0.333"


def test_a_thread_pool_prints_in_the_cell_that_gave_it_the_work(local):
    local.on_ranks(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(1); pool.submit(int).result();"
    )

    cell = local.on_ranks("pool.submit(print, 'two').result(); pool.shutdown()")

    assert cell.text == "[ranks 0-1] two"


def test_a_native_flood_can_be_stopped_too(local):
    cell = local.begin("%%distributed\nimport os\nwhile True: os.write(1, b'y\\n' * 4000)")
    cell.wait_for_text("more lines")

    assert "stopped at" in cell.stop().settle()


def test_tables_that_begin_and_end_alike_stay_whole(local):
    cell = local.on_ranks("print(f'name\\n{rank}\\nend'); print('done')")

    assert cell.lines == [
        *(f"[rank {rank}] {line}" for rank in (0, 1) for line in ("name", rank, "end")),
        "[ranks 0-1] done",
    ]


def test_each_ranks_accuracy_stands_under_its_own_epoch(local):
    cell = local.on_ranks(
        "for e, a in enumerate([91, 94, 96, 97][rank:][:3]):\n"
        "    print(f'Epoch {e}'); print(f'accuracy {a}')"
    )

    assert cell.lines == [
        line
        for e, a, b in ((0, 91, 94), (1, 94, 96), (2, 96, 97))
        for line in (f"[ranks 0-1] Epoch {e}", f"[rank 0] accuracy {a}", f"[rank 1] accuracy {b}")
    ]


def test_an_editors_hidden_request_gets_no_late_output(local):
    first = local.on_ranks(
        f"import os, threading, time\ndef later():\n"
        f"    {until_released('hidden')}\n    print('late')\n"
        "threading.Thread(target=later).start()"
    )
    hidden = local.begin("pass", store_history=False).wait()
    heard = hidden.messages

    (local.folder / "hidden").touch()

    first.wait_for_text(r"\[ranks 0-1\] late")
    assert hidden.messages == heard


def test_a_plot_that_begins_late_moves_no_display(local):
    cell = local.begin(
        f"%%distributed\nimport nbdist, os, time\nprint('early')\n{until_released('plot')}\n"
        "nbdist.log(loss=1); display({'text/html': 'table'}, raw=True)"
    )
    cell.wait_for_text(r"\[ranks 0-1\] early")

    (local.folder / "plot").touch()

    shown = [output for output in cell.wait().outputs if output]
    assert shown[0]["text/plain"].startswith("[ranks 0-1] early")
    assert sum("image/svg+xml" in output for output in shown) == 1
    assert shown[shown.index({"text/html": "table"}) - 1]["text/plain"].endswith("[ranks 0-1]")
