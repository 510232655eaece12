import pytest
from packaging.requirements import Requirement

from nbdist.errors import NbdistError
from nbdist.features.install import differences
from nbdist.features.install.choosing import VersionChoice, builds_for
from nbdist.features.install.messages import LibrariesInUse, NotebookVersions

PC = {"torch": "2.13.0+cu126", "numpy": "2.0", "sympy": "1.13"}
NOTEBOOK = NotebookVersions(
    {"peft": "0.17", "numpy": "2.3", "sympy": "1.14", "rich": "14", "torchvision": "0.29.1"},
    followed=["peft", "numpy", "torch"],
    unpublished=["mine"],
)


def choice(*typed, limits=(), kept=()):
    parsed = (list(map(Requirement, it)) for it in (typed, limits, kept))
    return VersionChoice(*parsed, PC, NOTEBOOK)


def test_the_notebook_decides_for_a_package_its_dependencies_and_whatever_is_new():
    assert choice("peft").constraints() == {
        "peft": "==0.17",
        "numpy": "==2.3",
        "rich": "==14",
        "torch": "==2.13.0+cu126",
        "torchvision": "==0.28.0+cu126",
        "torchaudio": "==2.11.0+cu126",
    }


@pytest.mark.parametrize(
    ("typed", "follows"),
    [("PEFT>=0.10", True), ("peft==0.10", False), ("peft @ https://example.test/p.whl", False)],
)
def test_the_line_may_say_otherwise(typed, follows):
    constraints = choice(typed).constraints()

    assert ("peft" in constraints) == follows and constraints["numpy"] == "==2.3"


def test_a_constraints_file_and_torchs_own_needs_come_before_the_notebook():
    constraints = choice(
        "peft", limits=["peft<0.12", "torch==2.7"], kept=["numpy<2.1"]
    ).constraints()

    assert [constraints[it] for it in ("peft", "numpy", "torch")] == [
        "<0.12",
        "<2.1",
        "==2.13.0+cu126",
    ]


def test_another_machines_torch_is_left_out_of_a_frozen_list():
    frozen = "torch==2.9.0", "torchvision==0.24.0", "nvidia-cublas-cu12==12.8", "nbdist==0.2.0"

    chosen = choice(*frozen, "nvidia-ml-py==12")

    assert list(map(str, chosen.requirements)) == ["torchvision", "nvidia-ml-py==12"]
    assert [it.split()[2].rstrip(":,") for it in chosen.notes] == list(frozen)


def test_a_package_from_the_users_own_folder_is_not_sought_in_an_index():
    with pytest.raises(NbdistError, match="may have another package of that name"):
        choice("mine")


def test_only_a_dependency_that_is_blamed_gives_way():
    chosen = choice("peft")

    assert chosen.relax("peft==0.17 depends on numpy<2.2. The user requested numpy==2.3")
    assert "numpy" not in chosen.constraints()
    assert not chosen.relax("No matching distribution found for peft==0.17")
    assert "numpy is 2.1 here" in chosen.unlike_the_notebook({"numpy": "2.1", "peft": "0.17"})[0]


def test_a_dependency_is_compiled_only_if_no_version_of_it_has_a_wheel():
    notebook = NotebookVersions({"peft": "1", "fast": "2"}, ["peft", "fast"], [], ["peft", "fast"])
    chosen = VersionChoice([Requirement("peft")], [], [], PC, notebook)

    assert chosen.relax("fast==2 has no usable wheels")
    assert chosen.options() == ["--only-binary=fast"]
    assert chosen.relax("No matching distribution found for fast")
    assert chosen.options() == []


def test_pytorchs_index_is_asked_only_when_the_machines_own_lacks_the_build():
    chosen, complaint = choice("torchvision"), "no version of torchvision==0.28.0+cu126"

    assert chosen.options() == [] and chosen.relax(complaint)
    assert chosen.options() == ["--extra-index-url=https://download.pytorch.org/whl/cu126"]
    assert not chosen.relax(complaint)


@pytest.mark.parametrize(
    ("torch", "vision", "audio"),
    [
        ("2.7.1+cu128", "0.22.1+cu128", "2.7.1+cu128"),
        ("2.9.1", "0.24.1", "2.9.1"),
        ("2.13.0+cpu", "0.28.0+cpu", "2.11.0+cpu"),
        ("2.14.1+cu126", "0.29.1+cu126", "2.11.0+cu126"),
        ("2.16.0+cu132", "0.29.2+cu132", "2.11.1+cu132"),
    ],
)
def test_torchvision_and_torchaudio_follow_torch(torch, vision, audio):
    assert [builds_for(torch, it)[0] for it in ("torchvision", "torchaudio")] == [vision, audio]


@pytest.mark.parametrize(
    ("torch", "installed", "stays"),
    [
        ("2.16.0+cu132", "0.29.1+cu132", True),
        ("2.16.0+cu132", "0.29.1", False),
        ("2.17.0.dev20261201+cu132", "0.30.0.dev20261201+cu132", True),
    ],
)
def test_an_installed_torchvision_stays_if_it_suits(torch, installed, stays):
    assert (builds_for(torch, "torchvision", installed) == [installed]) == stays


def test_builds_and_nbdists_own_libraries_are_no_differences_unless_a_cell_names_them():
    ours = {"torch": "2.13.0", "sympy": "1.13", "numpy": "2.9", "fast": "1+cpu", "regex": "1"}
    theirs = {"torch": "2.7.1", "sympy": "1.14", "numpy": "2.10", "fast": "1+cu126", "regex": "2"}
    reports = {0: LibrariesInUse(ours, ["numpy", "torch"], {}), 1: LibrariesInUse(theirs, [], {})}

    found = differences.differing(reports, {"sympy", "numpy"})

    assert differences.equalizing_line(found, {"regex"}) == "%dist_install numpy==2.10 regex"


def test_a_listing_includes_machines_that_have_not_imported_a_library_yet():
    in_use = LibrariesInUse({"peft": "2", "colorama": "1"}, ["peft"], {})
    reports = {0: in_use, 1: LibrariesInUse({}, [], {}), 2: LibrariesInUse({}, [], {})}

    filled = differences.as_if_imported(reports, {0: {"peft": "3"}, 1: {"peft": "1"}, 2: {}})

    assert differences.differing(filled, ()) == {"peft": {0: "2", 1: "1", 2: "none"}}
