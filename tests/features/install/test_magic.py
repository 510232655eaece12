"""A notebook with a local rank and a PC, each in an environment of its own."""

import tarfile

import pytest

from tests.support.notebook import Notebook
from tests.support.packages import Environment, only_index, unpack, write_wheel
from tests.support.waiting import wait_for
from tests.support.workers import has_ended, init_line, joined

VERSIONS = "import tuner, tokens; print(tuner.VERSION, tokens.VERSION)"


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    index = folder / "index"
    tuner = {it: write_wheel(index, f"tuner {it}", "tokens", "torch") for it in "123"}
    tokens = {it: write_wheel(index, f"tokens {it}") for it in "123"}
    pictures = write_wheel(index, "picture-kit 1", files={"pk.py": ""})
    ours = Environment(folder / "ours", tuner["2"], tokens["2"], pictures)
    theirs = Environment(folder / "theirs", tuner["1"], tokens["1"])
    pc = {"python": theirs.python, "env": only_index(index)}
    with (
        Notebook(folder / "laptop", python=str(ours.python), env=only_index(index)) as notebook,
        joined(notebook, init_line(1, "-n 1 --device cpu"), folder, pc) as (_, started),
    ):
        assert started.error is None, started.traceback
        notebook.ours, notebook.theirs, notebook.index = ours, theirs, index
        yield notebook


def a_missing_import_names_the_line_with_the_packages_own_name(laptop):
    assert "`%dist_install picture-kit` installs it" in laptop.fail("%distributed import pk")


def different_versions_are_named_once_while_the_cell_still_runs(laptop):
    until_told = f"while not os.path.exists({str(laptop.folder / 'go')!r}): time.sleep(0.01)"
    cell = laptop.begin(f"%%distributed\nimport os, time, tuner, tokens\nkept = 7\n{until_told}")

    cell.wait_for_text("makes them equal")
    (laptop.folder / "go").touch()

    assert cell.wait().text == (
        "The ranks use different versions of tokens (2 on rank 0, 1 on rank 1), "
        "tuner (2 on rank 0, 1 on rank 1). `%dist_install tokens tuner` makes them equal."
    )
    assert laptop.on_ranks(VERSIONS).lines == ["[rank 0] 2 2", "[rank 1] 1 1"]


def alone_it_lists_the_differences(laptop):
    assert laptop.run("%dist_install").lines == [
        "Package      Versions                     Notebook",
        "picture-kit  1 on rank 0, none on rank 1  1",
        "tokens       2 on rank 0, 1 on rank 1     2",
        "tuner        2 on rank 0, 1 on rank 1     2",
        "To make them equal: %dist_install picture-kit tokens tuner",
    ]


def the_pc_gets_the_notebooks_versions_and_its_rank_keeps_its_variables(laptop):
    (laptop.folder / "needs.txt").write_text(
        "# From the Mac\r\ntuner\r\ntorch==2.7.0\r\n", "utf-16"
    )

    shown = laptop.run("%dist_install picture_kit -r needs.txt").text

    assert "[rank 0] Nothing to install." in shown
    assert "[rank 1] Installed picture-kit 1, tokens 2 (was 1), tuner 2 (was 1)." in shown
    assert "[rank 1] Left out torch==2.7.0" in shown
    assert "old tokens, tuner are still loaded on rank 1. `%dist_restart --ranks 1`" in shown
    assert laptop.theirs.versions() == {"picture_kit": "1", "tokens": "2", "tuner": "2"}
    assert laptop.on_ranks("import pk; print(kept)").text == "[ranks 0-1] 7"


def with_nothing_to_do_no_installer_runs(laptop):
    stamp = laptop.theirs.folder.stat().st_mtime_ns

    assert laptop.run("%dist_install tuner >= 2, tokens").lines[0] == (
        "[ranks 0-1] Nothing to install."
    )
    assert laptop.theirs.folder.stat().st_mtime_ns == stamp


def a_restarted_rank_has_the_new_version(laptop):
    laptop.run("%dist_restart --ranks 1")

    assert laptop.on_ranks(VERSIONS).text == "[ranks 0-1] 2 2"
    assert laptop.run("%dist_install").text.endswith("are at equal versions.")


def a_change_by_another_notebook_is_told_once(laptop):
    (laptop.theirs.site / "tuner-2.dist-info").rename(laptop.theirs.site / "tuner-3.dist-info")

    assert "The old tuner is still loaded on rank 1" in laptop.on_ranks("pass").text
    assert laptop.on_ranks("pass").text == ""


def test_from_a_missing_import_to_equal_versions(laptop):
    a_missing_import_names_the_line_with_the_packages_own_name(laptop)
    different_versions_are_named_once_while_the_cell_still_runs(laptop)
    alone_it_lists_the_differences(laptop)
    the_pc_gets_the_notebooks_versions_and_its_rank_keeps_its_variables(laptop)
    with_nothing_to_do_no_installer_runs(laptop)
    a_restarted_rank_has_the_new_version(laptop)
    a_change_by_another_notebook_is_told_once(laptop)


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("'a; touch x'", "'a; touch x' does not name a package"),
        ("--target x", "unrecognized arguments: --target"),
        ("needs.txt", "write -r before it"),
    ],
)
def test_what_is_no_package_is_refused(laptop, line, told):
    assert told in laptop.fail(f"%dist_install {line}", "NbdistError")


@pytest.mark.slow
def test_stop_ends_the_installer_and_changes_nothing(laptop):
    project = laptop.index / "endless-1"
    project.mkdir()
    backend = 'requires = []\nbuild-backend = "endless"\nbackend-path = ["."]'
    (project / "pyproject.toml").write_text(f"[build-system]\n{backend}\n")
    began = laptop.index / "pid"
    (project / "endless.py").write_text(
        f"import os, time\nopen({str(began)!r}, 'w').write(str(os.getpid()))\ntime.sleep(600)"
    )
    with tarfile.open(laptop.index / "endless-1.tar.gz", "w:gz") as archive:
        archive.add(project, project.name)
    before = laptop.ours.files(), laptop.theirs.files()
    cell = laptop.begin("%dist_install tokens==3 endless")
    cell.wait_for_text(r"\[rank 0\] Processing .*endless")
    pid = int(wait_for(lambda: began.exists() and began.read_text(), "the build to begin"))

    assert "the ranks keep their variables" in cell.stop().traceback

    wait_for(lambda: has_ended(pid), "the build to end")
    assert (laptop.ours.files(), laptop.theirs.files()) == before


@pytest.mark.slow
def test_local_ranks_install_into_the_notebook_and_a_failing_pc_is_named(laptop):
    unpack(laptop.ours.site, *(write_wheel(laptop.folder, it) for it in ("only-here 1", "plots 1")))
    write_wheel(laptop.index, "plots 2")
    laptop.run("import importlib; importlib.invalidate_caches(); import plots")

    cell = laptop.begin("%dist_install plots==2 only-here").wait()

    assert "[rank 0] Installed plots 2 (was 1)." in cell.text
    assert "The notebook itself has the old plots loaded" in cell.text
    assert "rank 1 (" in cell.traceback and "Nothing was changed" in cell.traceback
    assert "only-here 1 is the notebook's version" in cell.traceback
    assert "plots" not in laptop.theirs.versions()
