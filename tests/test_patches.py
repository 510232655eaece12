"""Every patch is in the table, fits its library, and is reported when it stops fitting."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import nbdist
from nbdist.patches import Patches, checking, table
from nbdist.patches.table import Target

# Imports whichever of the table's libraries are installed. Reports go to stderr.
CHECK_THE_TABLE = """
import importlib, importlib.util
from nbdist.patches import Patches, checking, table
patches = Patches()
patches.check_table()
for target in table.TARGETS.values():
    if importlib.util.find_spec(target.library):
        importlib.import_module(target.module)
        print(target.path)
raise SystemExit(len(checking.reports))
"""
# Their libraries mean them to be assigned. `print` is only put back after a script.
SETTINGS = {"sys.argv", "sys.excepthook", "sys.stderr", "sys.stdout", "tempfile.tempdir"}
SETTINGS |= {"builtins.print"}
PATH = "tiny.trainer:Trainer.step"
SOURCE = "class Trainer:\n    def step(self, batch):\n        return 'stepped ' + batch\n"


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The file of a module that has a row in the table."""
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/__init__.py").write_text("__version__ = '2.0'")
    (tmp_path / "tiny/trainer.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    target = Target(PATH, "self, batch", text="stepped")
    monkeypatch.setitem(table.TARGETS, PATH, target)
    monkeypatch.setitem(table.REASONS, target, "count the steps")
    monkeypatch.setattr(checking, "reports", {})
    monkeypatch.setattr(checking, "_fitting", set())
    yield tmp_path / "tiny/trainer.py"
    for name in ("tiny", "tiny.trainer"):
        sys.modules.pop(name, None)


@pytest.mark.timeout(300)  # It imports every library that nbdist patches.
def test_all_rows_fit_the_installed_libraries():
    done = subprocess.run([sys.executable, "-c", CHECK_THE_TABLE], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    unchecked = {table.TARGETS[it].library for it in table.TARGETS.keys() - done.stdout.split()}
    assert unchecked <= {"ultralytics"}


def test_a_patch_that_has_no_row_warns_which_fails_any_test():
    with Patches() as patches, pytest.warns(UserWarning, match="Add parse of .* to .*table.py"):
        patches.set(ast, "parse", ast.parse)


def test_no_source_file_assigns_to_a_library_behind_the_tables_back():
    found = set()
    for path in Path(nbdist.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        foreign = {
            (alias.asname or alias.name).partition(".")[0]
            for node in nodes
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            if not getattr(node, "module", alias.name).startswith("nbdist")
        }
        for node in nodes:
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                changed = ast.unparse(node)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr":
                changed = f"{ast.unparse(node.args[0])}.*"
            else:
                continue
            if changed.partition(".")[0] in foreign and not changed.startswith("sys.modules["):
                found.add(changed)

    assert "sys.stdout" in found and found <= SETTINGS


@pytest.mark.parametrize("imported_first", [False, True])
def test_wrappers_stack_on_import_and_are_undone(library, capsys, imported_first):
    if imported_first:
        importlib.import_module("tiny.trainer")
    with Patches() as patches:
        patches.wrap(PATH, lambda step, trainer, batch: step(trainer, batch) + "!")
        patches.wrap(PATH, lambda step, trainer, batch: step(trainer, batch.upper()))
        assert ("tiny" in sys.modules) == imported_first
        trainer = importlib.import_module("tiny.trainer").Trainer()

        assert (trainer.step("a"), trainer.step.__name__) == ("stepped A!", "step")

    assert (trainer.step("a"), capsys.readouterr().err) == ("stepped a", "")


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("def step", "def run", "is gone"),
        ("class Trainer", "class Learner", "is gone"),
        ("self, batch", "self, model, batch", "takes (self, model, batch), not (self, batch)"),
        ("stepped", "did", "no longer has the text 'stepped'"),
    ],
)
def test_a_changed_library_is_reported_once_and_still_imports(library, capsys, old, new, problem):
    library.write_text(SOURCE.replace(old, new))
    with Patches() as patches:
        patches.check_table()
        patches.wrap(PATH, lambda step, *args: step(*args))

        importlib.import_module("tiny.trainer")

    (report,) = capsys.readouterr().err.splitlines()
    assert report.startswith("tiny 2.0 on ") and f"count the steps ({PATH} {problem})" in report


@pytest.mark.parametrize(("versions", "is_reported"), [("1", False), ("[2-9]", True)])
def test_a_row_for_some_versions_is_not_missed_in_others(library, capsys, versions, is_reported):
    library.write_text("")
    target = table.TARGETS[PATH] = Target(PATH, versions=versions)
    with Patches() as patches, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(table.REASONS, target, "count the steps")
        patches.wrap(PATH, lambda step, *args: step(*args))

        importlib.import_module("tiny.trainer")

    assert ("is gone" in capsys.readouterr().err) == is_reported


def test_a_module_that_has_moved_is_reported_when_its_library_is_imported(library, capsys):
    library.rename(library.with_name("learner.py"))
    with Patches() as patches:
        patches.check_table()

        importlib.import_module("tiny")

    assert f"{PATH} is gone" in capsys.readouterr().err


def test_a_rank_reports_at_its_start_and_at_an_import(notebook, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import logging\n"
        "plain = logging.Logger.addHandler\n"
        "logging.Logger.addHandler = lambda self, handler: plain(self, handler)\n"
    )
    (tmp_path / "ultralytics").mkdir()
    (tmp_path / "ultralytics/__init__.py").touch()
    notebook.run(
        "import os; os.environ['PYTHONPATH'] = os.pathsep.join("
        f"[{str(tmp_path)!r}, os.environ.get('PYTHONPATH', '')])"
    )

    started = notebook.run("%dist_init -n 1 --device cpu").text
    imported = notebook.on_ranks("import ultralytics").text

    assert started.count("has changed") == 1 and "addHandler takes (self, handler)" in started
    assert imported.count("has changed") == 1 and "ultralytics.utils:RANK is gone" in imported
