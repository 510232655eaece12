"""A Hugging Face hub on loopback, whose one repository is a folder."""

import hashlib
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


@contextmanager
def mock_hub(folder):
    """Gives its address, and the names of the files that were downloaded with each token."""
    fetched = defaultdict(set)

    def answer(path):
        files = sorted(folder.glob("*"))
        if "/tree/" in path:
            return [
                {"type": "file", "path": it.name, "size": it.stat().st_size, "oid": etag(it)}
                for it in files
            ]
        siblings = [{"rfilename": it.name} for it in files]
        return {"id": "tiny/model", "sha": COMMIT, "siblings": siblings}

    def etag(file):
        return hashlib.sha1(file.read_bytes()).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file, data = folder / self.path.rpartition("/")[2], b""
            if self.path.startswith("/api/models/"):
                data = json.dumps(answer(self.path)).encode()
            elif file.is_file():
                data = file.read_bytes()
            self.send_response(200 if data else 404)
            self.send_header("X-Error-Code", "" if data else "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            if "/resolve/" in self.path:
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                fetched[token].add(self.path.rpartition("/")[2])
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
