"""Rules for the source that no linter holds."""

import ast
import re
import tomllib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def modules_in(folder):
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text(encoding="utf-8")
        )
        for path in (ROOT / folder).rglob("*.py")
    }


def is_within(module, packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for module, tree in modules_in("nbdist").items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(module)

    assert {name: modules for name, modules in places.items() if len(modules) > 1} == {}


def test_a_module_that_says_it_is_pure_is_held_to_that_and_has_a_test():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    (contract,) = (
        it for it in settings["tool"]["importlinter"]["contracts"] if it.get("id") == "pure"
    )
    pure = [
        module
        for module, tree in modules_in("nbdist").items()
        if re.search(r"\bPure\b", ast.get_docstring(tree) or "")
    ]
    imported_by_tests = {
        f"{node.module}.{alias.name}"
        for tree in modules_in("tests").values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }

    assert "nbdist.cluster.roster" in pure
    assert [it for it in pure if not is_within(it, contract["source_modules"])] == []
    assert [it for it in pure if not any(is_within(name, [it]) for name in imported_by_tests)] == []


def test_the_core_names_no_magic_of_a_feature():
    magic = re.compile(r"%dist_(push|pull|resync|upload|download|share|run|map|output|timeline)")
    naming = [
        module
        for folder in ("agent", "cluster", "disk", "frontend", "group", "pictures", "rank")
        for module, tree in modules_in(f"nbdist/{folder}").items()
        if magic.search(ast.unparse(tree))
    ]

    assert naming == ["nbdist.group.standalone"]  # A plain script's process has no features.


def test_the_architecture_page_names_only_files_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = [
        f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}"
        for folder in ("nbdist", "tests")
        for path in [ROOT / folder, *(ROOT / folder).rglob("*")]
    ]

    named = re.findall(r"`([\w/]+(?:\.py|/))`", page)

    assert [name for name in named if not any(it.endswith(f"/{name}") for it in paths)] == []
