import ast
import sys

import pytest

from nbdist.errors import NbdistError
from nbdist.features.install import fetching
from nbdist.features.install.messages import Wanted
from nbdist.features.install.reading import join_words, read_wanted

TEXT = """\
# Café
peft==0.17.1  # The paper's.

transformers[torch] >= 4.50, \\
    <5
-r "more needs/extra.txt"
"""


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "more needs").mkdir()
    (tmp_path / "more needs/extra.txt").write_text("rich\n-c ..\\limits.txt\n-rextra.txt", "utf-16")
    (tmp_path / "limits.txt").write_text("numpy<2")
    (tmp_path / "needs.txt").write_text(TEXT, encoding, newline=end)

    wanted, notes = read_wanted([], [tmp_path / "needs.txt"])

    assert wanted.requirements == ["peft==0.17.1", "transformers[torch]<5,>=4.50", "rich"]
    assert (wanted.constraints, notes) == (["numpy<2"], [])


def test_urls_indexes_and_hashes(tmp_path):
    (file := tmp_path / "needs.txt").write_text(
        "--extra-index-url https://example.test/whl\n--pre\n"
        "-e git+https://example.test/a.git#egg=a\n"
        "b==1 \\\n  --hash=sha256:00 \\\n  --hash=sha256:11"
    )

    wanted, notes = read_wanted([], [file])

    options = ["--extra-index-url=https://example.test/whl", "--pre"]
    assert wanted == Wanted(["b==1"], ["git+https://example.test/a.git#egg=a"], [], options)
    assert notes == [f"The hashes in {file} are not checked."]


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("numpy=1.26=py311_0", "does not name a package"),
        ("-e .", "is a path"),
        ("..\\wheels\\a-1-py3-none-any.whl", "is a path"),
        ("--target /elsewhere", "does not take --target"),
        ("-f wheels", "needs a URL"),
        ("-r lost.txt", "Cannot read .*lost.txt"),
    ],
)
def test_a_line_that_cannot_be_followed_is_named(tmp_path, line, told):
    (tmp_path / "needs.txt").write_text(f"peft\n\n{line}\n")

    with pytest.raises(NbdistError, match=f"needs.txt, line 3: .*{told}"):
        read_wanted([], [tmp_path / "needs.txt"])


@pytest.mark.parametrize("name", ["--target=x", "a\n--pre", "$(b)", "a @ https://b/c\n--pre", ""])
def test_a_name_cannot_become_an_option_or_a_command(name):
    with pytest.raises(NbdistError, match="does not name a package"):
        read_wanted([name], [])


@pytest.mark.parametrize("start", ["--proxy ", "-r ", "a b @ "])
def test_a_token_comes_from_the_notebooks_environment_and_is_never_shown(
    tmp_path, monkeypatch, start
):
    monkeypatch.setenv("MY_TOKEN", "s3cret")
    url, file = "https://me:${MY_TOKEN}@example.test/simple", tmp_path / "needs.txt"
    file.write_text(f"-i {url}")
    assert read_wanted([], [file])[0].options == [
        "--index-url=https://me:s3cret@example.test/simple"
    ]

    file.write_text(start + url)
    with pytest.raises(NbdistError, match=r"line 1: .*[/\\]\*+@example") as refusal:
        read_wanted([], [file])

    assert "s3cret" not in str(refusal.value)


def test_spaces_and_commas_on_the_line():
    words = ["peft", ">=", "0.10,", "<1,", "rich,", "numpy<2"]

    wanted, _ = read_wanted(join_words(words), [])

    assert wanted.requirements == ["peft<1,>=0.10", "rich", "numpy<2"]


@pytest.mark.parametrize("url", ["https://me:s3cret@example.test/a", "http://b.test/?key=s3cret"])
def test_a_token_is_on_no_command_line_and_in_no_message(tmp_path, monkeypatch, url):
    program = "import os, sys; e = os.environ; open('seen', 'w').write(repr([sys.argv[1:], "
    program += "e['PIP_INDEX_URL'], e['UV_INDEX_URL']])); sys.exit('No ' + e['PIP_INDEX_URL'])"
    command = [sys.executable, "-S", "-c", program]
    monkeypatch.setattr(fetching, "installer_command", lambda *it: [*command, *it])
    options = [f"--index-url={url}", f"--find-links={url}", "--pre"]

    with pytest.raises(NbdistError, match=r"No http.*\*") as failure:
        fetching.Installer(tmp_path, lambda: None, print).fetch([], options)

    arguments, *indexes = ast.literal_eval((tmp_path / "seen").read_text())
    assert "s3cret" not in f"{arguments} {failure.value}" and "--pre" in arguments
    assert indexes == [url, url] and options[1] in (tmp_path / "wanted.txt").read_text("utf-8")
