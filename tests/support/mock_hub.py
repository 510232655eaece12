"""A Hugging Face hub on loopback. Its repositories are the folders ORG/NAME and datasets/ORG/NAME.

A repository with a file `.gated` gives its files only for the token in that file.
"""

import hashlib
import json
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_REQUEST = re.compile(
    r"/(?P<api>api/)?(models/)?(?P<repository>(datasets/)?[^/?]+(/[^/?]+)?)"
    r"(/(?P<verb>\w+)/[^/?]+/?(?P<file>[^?]*))?"
)


def _hash(data):
    return hashlib.sha1(data).hexdigest()


def _answer(folder, request, token):
    """The status, an error's code, the commit and the body."""
    place = folder / request["repository"]
    found = (it for it in sorted(place.rglob("*")) if it.is_file())
    files = {it.relative_to(place).as_posix(): it.read_bytes() for it in found}
    commit = _hash(repr([(name, _hash(data)) for name, data in files.items()]).encode())
    if not files:
        return 401, "RepoNotFound", commit, b""
    if request["api"] and request["verb"] != "tree":
        siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        facts = {"id": request["repository"], "sha": commit, "siblings": siblings}
        return 200, "", commit, json.dumps(facts).encode()
    if files.get(".gated", token.encode()) != token.encode():
        return 401, "GatedRepo", commit, b""
    if request["api"]:
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": _hash(data)}
            for name, data in files.items()
            if name.startswith(request["file"])
        ]
        return 200, "", commit, json.dumps(tree).encode()
    if request["file"] not in files:
        return 404, "EntryNotFound", commit, b""
    return 200, "", commit, files[request["file"]]


@contextmanager
def mock_hub(folder):
    """Gives its address, and the names of the files that were downloaded with each token."""
    fetched = defaultdict(set)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            request = _REQUEST.match(unquote(self.path))
            status, code, commit, data = _answer(folder, request, token)
            if self.command == "GET" and request["verb"] == "resolve":
                fetched[token].add(request["file"])
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", _hash(data))
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
