"""One machine's part, with real pip and uv, in environments whose torch is a make-believe one."""

import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

from nbdist.features.install.messages import InstallPackages, NotebookVersions, Wanted
from tests.support import build_windows
from tests.support.packages import Environment, only_index, unpack, write_wheel
from tests.support.requirements import require

pytestmark = pytest.mark.slow

AGENT = """
import msgspec, pathlib, sys
from nbdist.errors import NbdistError
from nbdist.features.install import installing, messages
from nbdist.machine import own_package
{before}
request = msgspec.json.decode(sys.argv[1], type=messages.InstallPackages)
try:
    done = installing.install_packages(request, lambda: None, lambda it: print(it, flush=True))
except NbdistError as error:
    sys.exit(str(error))
print(done.changes, *done.notes, sep="\\n")
"""


class Machine(Environment):
    def __init__(self, folder, installer):
        self.index = folder / "index"
        self.env = os.environ | only_index(self.index)
        super().__init__(folder / "José's env", write_wheel(folder, "torch 2.13.0+cu126"))
        (self.site / "borrowed.pth").unlink()  # pip would read hundreds of packages.
        for module in ("msgspec", "packaging", "psutil", "pip"):
            if module != "pip" or installer == "pip":
                (self.site / module).symlink_to(__import__(module).__path__[0])
        if installer == "uv":
            uv = shutil.which("uv") or shutil.which("uv", path=build_windows.CACHE / "uv/bin")
            require(uv, "needs uv")
            self.env["PATH"] += os.pathsep + os.path.dirname(uv)

    def has(self, *release, **options):
        unpack(self.site, write_wheel(self.index, *release, **options))

    def begin(self, *typed, notebook=None, urls=(), before="", options=()):
        versions = NotebookVersions(notebook or {}, list(notebook or {}), [], compiled=["hub"])
        wanted = Wanted(list(typed), urls, options=options)
        request = msgspec.json.encode(InstallPackages(0, wanted, versions))
        command = [self.python, "-c", AGENT.format(before=before), request]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=self.env, **options)

    def install(self, *typed, **options):
        return self.begin(*typed, **options).communicate()[0]


class Index(SimpleHTTPRequestHandler):
    def send_head(self):
        if "private" in self.path and "Authorization" not in self.headers:
            return self.send_error(401)
        return super().send_head()


@pytest.fixture(params=["pip", "uv"])
def pc(tmp_path, request):
    require(os.name == "posix", "needs symbolic links")
    return Machine(tmp_path, request.param)


@pytest.fixture
def url(tmp_path):
    """Where the test's folder is served."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Index, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


with_uv_alone = pytest.mark.parametrize("pc", ["uv"], indirect=True)  # It is much quicker.


def test_versions_follow_the_notebook_where_they_can_and_torchvision_follows_torch(pc, tmp_path):
    pc.has("tokens 1", files={"tokens/__init__.py": "", "tokens/gone.py": ""})
    pc.has("older 1", "tokens<2")
    for release in ("tokens 2", "tokens 3", "hub 1", "torch 2.14.0"):
        write_wheel(pc.index, release)
    for build in ("0.28.0", "0.28.0+cpu", "0.28.0+cu126", "0.28.0+cu130", "0.29.0+cu126"):
        write_wheel(pc.index, f"torchvision {build}", "torch")
    program = {"files": {"tuner.py": "def main(): print('tuned')"}, "script": "tune = tuner:main"}
    write_wheel(pc.index, "tuner 1", "tokens", "hub", "torchvision", "torch>=2", **program)
    (pc.index / "hub-2.tar.gz").write_text("The notebook's version would have to be compiled.")
    url = write_wheel(tmp_path, "direct 1").as_uri()

    told = pc.install("tuner", urls=[url], notebook={"tuner": "1", "tokens": "2", "hub": "2"})

    assert pc.versions() == {
        "torch": "2.13.0+cu126",
        "torchvision": "0.28.0+cu126",
        "tuner": "1",
        "tokens": "2",
        "hub": "1",
        "older": "1",
        "direct": "1",
    }, told
    assert "hub is 1 here, as the notebook's 2" in told and "older 1 needs tokens<2" in told
    assert not (pc.site / "tokens/gone.py").exists()
    assert subprocess.check_output([pc.python.with_name("tune")]) == b"tuned\n"


def test_a_package_that_needs_another_torch_is_refused(pc):
    write_wheel(pc.index, "torch 2.14.0")
    write_wheel(pc.index, "greedy 1", "torch>=2.14")

    told = pc.install("greedy")

    assert "torch 2.13.0+cu126 is never replaced" in told and "torch>=2.14" in told
    assert pc.versions() == {"torch": "2.13.0+cu126"}


@with_uv_alone
def test_what_torch_needs_through_other_packages_stays_as_it_is(pc):
    pc.has("torch 2.13.0+cu126", "cuda-toolkit[cublas]", "sympy")
    pc.has("cuda-toolkit 13", "nvidia-cublas>=13; extra == 'cublas'")
    pc.has("sympy 1", "mpmath<2")
    pc.has("nvidia-cublas 13")
    pc.has("mpmath 1")
    for release in ("nvidia-cublas 14", "mpmath 2"):
        write_wheel(pc.index, release)
    write_wheel(pc.index, "arrays 1", "nvidia-cublas>=14")
    write_wheel(pc.index, "sums 1", "mpmath")
    before = pc.versions()

    assert "never replaced" in pc.install("arrays")
    told = pc.install("sums", notebook={"sums": "1", "mpmath": "2"})

    assert pc.versions() == before | {"sums": "1"}, told


@with_uv_alone
def test_a_build_for_another_cuda_leaves_the_files_that_it_shares_with_torchs(pc):
    library = "nvidia/nccl/lib/libnccl.so.2"
    pc.has("torch 2.13.0+cu126", "nvidia-nccl-cu12==2")
    pc.has("nvidia-nccl-cu12 2", files={library: "torch's"})
    for version in "23":
        write_wheel(pc.index, f"nvidia-nccl-cu13 {version}", files={library: "another"})
        write_wheel(pc.index, f"boost {version}", f"nvidia-nccl-cu13=={version}")

        assert f"'{version}')" in pc.install(f"boost=={version}")

        assert (pc.site / library).read_text() == "torch's"


@with_uv_alone
def test_an_environment_that_only_lends_its_packages_is_not_changed(pc, tmp_path):
    unpack(base := tmp_path / "base", write_wheel(pc.index, "tokens 1"))
    (pc.site / "base.pth").write_text(str(base))
    write_wheel(pc.index, "tokens 2")

    told = pc.install("tokens==2", before=f"own_package.ROOT = pathlib.Path({str(base)!r})")

    assert pc.versions()["tokens"] == "2" and (base / "tokens/__init__.py").exists(), told


def test_no_login_is_shown(pc, url):
    login = url.replace("//", "//s3cret@")

    told = pc.install(f"torch @ {login}/torch.whl")
    told += pc.install(f"private @ git+{login}/private")

    assert "Left out torch" in told and "Nothing was changed" in told and "s3cret" not in told


@pytest.mark.parametrize("option", ["--index-url", "--extra-index-url"])
def test_an_index_gets_its_login(pc, tmp_path, url, option):
    write_wheel(tmp_path / "private/tokens", "tokens 1")
    pc.env |= {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{url}/own", "PIP_NO_CACHE_DIR": "1"}
    (pc.index / "uv.toml").write_text(f"index-url = '{url}/own'\nno-cache = true")

    told = pc.install("tokens", options=[f"{option}={url.replace('//', '//me:word@')}/private"])

    assert pc.versions().get("tokens") == "1", told


def test_a_package_that_came_with_an_update_no_longer_hides_the_installed_one(pc, tmp_path):
    pc.has("tokens 1")
    unpack(update := tmp_path / "update", write_wheel(pc.index, "tokens 2"))
    pc.env["PYTHONPATH"] += os.pathsep + str(update)

    told = pc.install("tokens==1", before=f"own_package.ROOT = pathlib.Path({str(update)!r})")

    program = [pc.python, "-c", "import tokens; print(tokens.VERSION)"]
    assert subprocess.check_output(program, env=pc.env) == b"1\n", told


def test_pytorchs_index_supplies_a_build_and_a_url_keeps_its_login(pc, tmp_path, url):
    private = write_wheel(tmp_path / "private", "direct 1").name
    write_wheel(tmp_path / "own/torchvision", "torchvision 0.28.0")
    write_wheel(tmp_path / "pytorch/cu126/torchvision", "torchvision 0.28.0+cu126")
    pc.env |= {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": f"{url}/own", "PIP_NO_CACHE_DIR": "1"}
    (pc.index / "own.txt").write_text("torchvision<1")  # pip's errors merge it with ours.
    pc.env["PIP_CONSTRAINT"] = str(pc.index / "own.txt")
    (pc.index / "uv.toml").write_text(f"index-url = '{url}/own'\nno-cache = true")
    elsewhere = f"sys.modules[installing.VersionChoice.__module__]._PYTORCH_INDEX = '{url}/pytorch'"
    login = url.replace("//", "//me:word@")

    told = pc.install("torchvision", f"direct @ {login}/private/{private}", before=elsewhere)

    assert [pc.versions().get(it) for it in ("torchvision", "direct")] == ["0.28.0+cu126", "1"], (
        told
    )


@with_uv_alone
def test_a_torch_without_a_tag_gets_a_torchvision_without_one(pc):
    (pc.site / "torch-2.13.0+cu126.dist-info").rename(pc.site / "torch-2.13.0.dist-info")
    for build in ("0.28.0", "0.28.0+cu126"):
        write_wheel(pc.index, f"torchvision {build}")

    assert "'torchvision': ('', '0.28.0')" in pc.install("torchvision==0.24.0")


@with_uv_alone
def test_a_wheel_that_is_damaged_changes_nothing(pc):
    pc.has("tokens 1")
    write_wheel(pc.index, "tokens 2")
    wheel = write_wheel(pc.index, "tuner 1", "tokens>=2")
    wheel.write_bytes(wheel.read_bytes().replace(b"VERSION", b"DAMAGED"))
    before = pc.files()

    assert "Nothing was changed" in pc.install("tuner")
    assert pc.files() == before


@with_uv_alone
def test_two_notebooks_take_turns(pc):
    write_wheel(pc.index, "tokens 1")
    for name in ("first", "second"):
        write_wheel(pc.index, f"{name} 1", "tokens")

    import fcntl

    with (pc.folder / ".nbdist.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        agents = pc.begin("first"), pc.begin("second")
        assert all(it.stdout.readline().startswith("Waiting for another") for it in agents)
    told = "".join(it.communicate()[0] for it in agents)

    assert pc.versions().keys() == {"torch", "first", "second", "tokens"}
    assert told.count("'tokens': ('', '1')") == 1


@with_uv_alone
def test_a_worker_starts_again_after_a_kill_took_away_a_package_that_nbdist_needs(pc):
    pc.has("pyzmq 26", files={"zmq.py": ""})
    write_wheel(pc.index, "pyzmq 27", files={"zmq.py": ""})
    before = pc.files()
    dying = "import os; from nbdist.machine import whole_files as it; replace = it.replace\n"
    dying += "it.replace = lambda a, b: (replace(a, b), a.name == 'zmq.py' and os._exit(1))"
    pc.install("pyzmq==27", before=dying)
    assert not (pc.site / "zmq.py").exists()

    subprocess.run([pc.python, "-c", "import nbdist, zmq"], env=pc.env, check=True)

    assert pc.files() == before


@with_uv_alone
def test_an_update_gets_its_dependencies(pc, tmp_path):
    write_wheel(pc.index, "new-need 1", "its-need", "torch")
    write_wheel(pc.index, "its-need 1")
    (update := tmp_path / "update").mkdir()
    program = "from nbdist.supervisor.dependencies import main; main()"

    subprocess.run([pc.python, "-c", program, update, "new-need>=1"], env=pc.env, check=True)

    assert {it.stem for it in update.glob("*.dist-info")} == {"new_need-1", "its_need-1"}
